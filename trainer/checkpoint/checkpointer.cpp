#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/checkpoint/rank_state.h>
#include <fulmen/trainer/checkpoint/relocation.h>
#include <fulmen/trainer/checkpoint/state_difference.h>
#include <fulmen/trainer/checkpoint/trained_with.h>
#include <fulmen/trainer/loops/fit.h>

namespace fulmen::detail {

namespace fs = std::filesystem;

std::vector<std::pair<std::string, Stateful*>> Checkpointer::stateful_parts() const {
  std::vector<std::pair<std::string, Stateful*>> parts = {{"module", &run_.module},
                                                          {"data", &run_.data}};
  std::map<std::string, int> seen;
  for (const auto& callback : run_.trainer.callbacks) {
    const std::string name = callback->state_key();
    parts.emplace_back(fmt::format("callbacks.{}.{}", name, seen[name]++), callback.get());
  }
  return parts;
}

Settings Checkpointer::settings() const {
  Settings all = run_.run_options.settings;
  all.merge(settings_of(run_.options));
  return all;
}

State Checkpointer::weights(bool for_resuming) const {
  const State own = run_.loader.frozen().left_out_of(run_.context.weights());
  const bool leaves_out = needs_base(own);
  State state;
  state.set_part("model", own);
  for (const auto& callback : run_.trainer.callbacks) {
    State offered;
    run_.hooks.invoke(*callback, "weights_to_save", [&] { offered = callback->weights_to_save(); });
    for (const auto& [name, text] : offered.texts()) state.set_text("model." + name, text);
    for (const auto& [name, tensor] : offered.tensors()) {
      // The average of a weight that has not changed is that weight.
      if (leaves_out && !own.contains(name)) continue;
      const at::Tensor& trained = own.tensor(name);
      state.set_tensor("model." + name, tensor);
      if (for_resuming) state.set_tensor(fmt::format("{}.{}", kTrainedPart, name), trained);
    }
  }
  if (const std::string& config = run_.run_options.config; !config.empty())
    state.set_text("config", config);
  save_fixed_options(state, run_.module, "model");
  save_fixed_options(state, run_.data, "data");
  return state;
}

std::vector<std::string> Checkpointer::savers() const {
  std::vector<std::string> starts;
  for (const auto& [name, part] : stateful_parts()) {
    const auto* callback = dynamic_cast<const Callback*>(part);
    if (callback != nullptr && callback->role() == Callback::Role::checkpoint)
      starts.push_back(name);
  }
  return starts;
}

State Checkpointer::share_of_rank(const State& all) const {
  State own;
  for (const char* part : {"callbacks", "data", "flags", "loader.train.stream", "module",
                           "precision", "random", "replay"})
    own.set_part(part, all.part(part));
  for (const std::string& saver : savers()) own.erase_part(saver);
  for (const auto& buffer : run_.module.named_buffers()) {
    for (const char* part : {"model", kTrainedPart}) {
      if (const std::string name = fmt::format("{}.{}", part, buffer.key()); all.contains(name))
        own.set_tensor(name, all.tensor(name));
    }
  }
  return own;
}

State Checkpointer::state_of(const Stateful& owner) const {
  // The hook that asks for a checkpoint may have stepped just before.
  run_.step.guard.refuse_stray_step();
  State own;
  run_.hooks.invoke(owner, "state_dict", [&] { own = owner.state_dict(); });
  return own;
}

State Checkpointer::everything() const {
  run_.boundary.flush("save_checkpoint");
  State state = weights(/*for_resuming=*/true);
  if (run_.fit != nullptr) {
    // A resumed run whose epoch has no batch left is never given the Metric objects.
    run_.log.compute_epoch(run_.fit->loop.metrics);
    state.merge(run_.fit->state_dict());
  }
  for (const auto& [name, owner] : stateful_parts()) state.set_part(name, state_of(*owner));
  if (run_.group.is_job() && run_.fit != nullptr) {
    std::vector<State> shares;
    for (const std::string& message :
         run_.group.gather("the ranks' state", MessageWriter().state(share_of_rank(state)).bytes()))
      shares.push_back(MessageReader(message).state());
    add_ranks(state, shares);
  }
  for (const auto& [name, value] : settings()) state.set_text("settings." + name, value);
  state.set_text(kRootKey, fs::absolute(run_.options.default_root_dir));
  if (!resume_point_ || run_.fit == nullptr) return state;
  // Going back brings back neither the time spent nor the files that a saver has removed.
  state.merge(
      difference(state, *resume_point_, kResumePoint, [starts = savers()](const std::string& name) {
        return name == "seconds" || std::ranges::any_of(starts, [&](const std::string& start) {
                 return name.starts_with(start + ".");
               });
      }));
  return state;
}

void Checkpointer::write(const fs::path& path, const State& state) {
  run_.step.guard.refuse_stray_step();
  last_is_behind_ = true;
  if (!run_.context.is_global_zero()) return;
  const Span span("writing checkpoints");
  if (prepared_folders_.insert(path.parent_path()).second)
    prepare_folder(fs::absolute(path).parent_path());
  // Someone may have removed it since.
  create_folder(path.parent_path());
  const std::string checksum = write_checkpoint(path, state);
  if (state.contains(kBatchesKey) && run_.options.enable_checkpointing)
    remember_checkpoint(run_.context.run_dir(), path, checksum);
}

void Checkpointer::save(const fs::path& path, bool weights_only) {
  if (health_ != Health::sound && !run_.context.is_global_zero()) return;
  if (health_ == Health::failed ||
      (health_ == Health::interrupted && !run_.options.enable_checkpointing)) {
    save_after_failure(path);
  } else if (weights_only) {
    // So that rank 0 writes only once the others have seen which names are free.
    if (is_sound()) run_.group.exchange("save_checkpoint");
    if (is_sound()) run_.backlog.flush();
    // All that an evaluation needs.
    State state = weights(/*for_resuming=*/false);
    // After a signal only rank 0 is here, and a `state_dict` may need the others.
    const State last =
        is_sound() ? State() : map_checkpoint(last_checkpoint_in(run_.context.run_dir()));
    state.set_part("module", is_sound() ? state_of(run_.module) : last.part("module"));
    state.set_part("data", is_sound() ? state_of(run_.data) : last.part("data"));
    write(path, state);
  } else if (health_ == Health::interrupted) {
    write(path, map_checkpoint(last_checkpoint_in(run_.context.run_dir())));
  } else if (holds_requests_) {
    requests_.insert(path);
  } else {
    write(path, everything());
  }
}

// The failure may have come halfway through a step: there is nothing to resume from, and any file
// that is there already is worth more than these weights.
void Checkpointer::save_after_failure(fs::path path) {
  while (fs::exists(path))
    path.replace_filename(path.stem().string() + "-after-error" + path.extension().string());
  write(path, weights(/*for_resuming=*/false));
  note(fmt::format("The weights as they stand, with no training state, are in {}", path.string()));
}

void Checkpointer::serve_requests() {
  for (const fs::path& path : std::exchange(requests_, {})) write(path, everything());
}

void Checkpointer::save_last() {
  if (run_.options.enable_checkpointing) {
    const fs::path path = last_checkpoint_in(run_.context.run_dir());
    const State state = everything();
    // The hooks that end a fit mostly change nothing.
    const auto is_time = [](const std::string& name) { return name == "seconds"; };
    last_is_resume_point_ = last_is_resume_point_ && resume_point_ && fs::exists(path) &&
                            difference(state, *resume_point_, kResumePoint, is_time).empty();
    if (!last_is_resume_point_) write(path, state);
  }
  last_is_behind_ = false;
}

void Checkpointer::mark_resume_point() {
  if (!run_.options.enable_checkpointing || std::exchange(has_resume_point_, true)) return;
  // In a file, it takes no memory, and it outlasts a hook that fails.
  save_last();
  if (run_.context.is_global_zero())
    resume_point_ = map_checkpoint(last_checkpoint_in(run_.context.run_dir()));
  last_is_resume_point_ = true;
}

bool Checkpointer::saves_last_in(int64_t epoch) const {
  const int64_t every = run_.options.save_last_every_n_epochs;
  return every > 0 && (epoch + 1) % every == 0;
}

void Checkpointer::stop_if_signalled() {
  if (run_.boundary.signal() == 0) return;
  save_last();
  interrupt();
}

void Checkpointer::interrupt() {
  run_.step.strategy.unshard();
  const int signal = run_.boundary.signal();
  const std::string outcome =
      run_.options.enable_checkpointing
          ? fmt::format("The state is in {}; to go on, set ckpt_path to last.",
                        last_checkpoint_in(run_.context.run_dir()).string())
          : "Nothing was saved, since enable_checkpointing is false.";
  throw Interrupted(signal, fmt::format("Stopped by {} at step {}. {}", signal_name(signal),
                                        run_.progress.global_step, outcome));
}

void Checkpointer::note_failure(const std::exception& error) {
  health_ =
      dynamic_cast<const Interrupted*>(&error) != nullptr ? Health::interrupted : Health::failed;
}

}  // namespace fulmen::detail
