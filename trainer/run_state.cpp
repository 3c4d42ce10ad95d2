#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint.h>
#include <fulmen/trainer/checkpoint_search.h>
#include <fulmen/trainer/rank_state.h>
#include <fulmen/trainer/run.h>
#include <fulmen/trainer/state_difference.h>
#include <fulmen/trainer/weights.h>

namespace fulmen::detail {

namespace fs = std::filesystem;

namespace {

// The module's own weights, where a callback has put others under "model".
constexpr const char* kTrainedPart = "trained";

// Weights may well fit a model that computes something else with them.
Settings of_the_model(Settings settings) {
  std::erase_if(settings, [](const auto& entry) {
    return !entry.first.starts_with("model.") && !entry.first.ends_with(".tokenizer");
  });
  return settings;
}

}  // namespace

std::vector<std::pair<std::string, Stateful*>> RunState::stateful_parts() const {
  std::vector<std::pair<std::string, Stateful*>> parts = {{"module", &run_.module()},
                                                          {"data", &run_.data()}};
  std::map<std::string, int> seen;
  for (const auto& callback : run_.callbacks()) {
    const Callback& object = *callback;
    const std::string name = class_name(typeid(object));
    parts.emplace_back(fmt::format("callbacks.{}.{}", name, seen[name]++), callback.get());
  }
  return parts;
}

Settings RunState::settings() const {
  Settings all = run_.run_options().settings;
  all.merge(settings_of(run_.options()));
  return all;
}

// Each rank reads the file for itself.
void RunState::require_same_start(const State* checkpoint) const {
  std::string own = checkpoint == nullptr ? "no checkpoint" : "a checkpoint";
  if (checkpoint != nullptr && checkpoint->contains(kBatchesKey))
    own += fmt::format(" after {} batches", checkpoint->text(kBatchesKey));
  const std::vector<std::string> all = run_.group().exchange("loading a checkpoint", own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all.front()) continue;
    throw OptionError("ckpt_path", fmt::format("leads rank 0 to {}, but rank {} to {}. Keep the "
                                               "runs on a file system that all nodes share.",
                                               all.front(), rank, all[rank]));
  }
}

std::optional<State> RunState::load_start() {
  const RunOptions& options = run_.run_options();
  if (!options.ckpt_path && !options.weights_path) return std::nullopt;
  const Module& module = run_.module();
  std::vector<at::Tensor> tensors = module.parameters();
  for (const at::Tensor& buffer : module.buffers()) tensors.push_back(buffer);
  const Float32View into_the_masters(run_.stepper().masters(), tensors);

  const bool resumes = run_.stage() == Stage::fit;
  const fs::path& root = run_.options().default_root_dir;
  auto found = options.ckpt_path ? find_checkpoint(*options.ckpt_path, root) : std::nullopt;
  require_same_start(found ? &found->state : nullptr);
  if (!found) {
    if (options.ckpt_path && !resumes) {
      throw OptionError(
          "ckpt_path",
          fmt::format("is 'last', but {} holds no checkpoint. Fit first, or name a file.",
                      root.string()));
    }
    if (options.ckpt_path)
      note(fmt::format("There is no checkpoint under {} yet, so the run starts afresh.",
                       root.string()));
    if (const auto& path = options.weights_path) load_weights(module, read_weights(*path), *path);
    return std::nullopt;
  }

  const std::string path = loaded_path_.emplace(found->path).string();
  // Before the state is moved out.
  const std::string label = found->label();
  for (const std::string& problem : found->passed_over) warn(printable(problem));
  if (!found->passed_over.empty())
    warn(fmt::format("falling back to the newest whole checkpoint, {}", path));
  if (resumes && !found->state.contains(kBatchesKey)) {
    throw InputError(
        fmt::format("{}: holds no training state to resume from. Pass it as weights_path.", path));
  }
  State checkpoint = std::move(found->state);
  if (resumes) {
    checkpoint = state_of_rank(with_difference(std::move(checkpoint), kResumePoint),
                               run_.global_rank(), run_.world_size());
  }
  State weights = checkpoint.part("model");
  if (resumes) weights.merge(checkpoint.part(kTrainedPart));
  load_weights(module, weights, path);
  note(resumes ? fmt::format("Resuming from {} at step {}", path,
                             checkpoint.integer("progress.global_step"))
               : fmt::format("Loaded {}", label));
  const Settings saved = checkpoint.part("settings").texts();
  if (resumes) {
    report_changes(saved, settings());
  } else if (!saved.empty()) {
    report_changes(of_the_model(saved), of_the_model(settings()));
  }
  return checkpoint;
}

void RunState::restore_listeners(const State& checkpoint) {
  for (const auto& entry : stateful_parts()) {
    const State own = checkpoint.part(entry.first);
    if (!own.empty())
      run_.blame(*entry.second, "load_state_dict", [&] { entry.second->load_state_dict(own); });
  }
}

State RunState::weights(bool for_resuming) const {
  const State own = run_.weights();
  State state;
  state.set_part("model", own);
  for (const auto& callback : run_.callbacks()) {
    const State offered =
        run_.blame(*callback, "weights_to_save", [&] { return callback->weights_to_save(); });
    for (const auto& [name, tensor] : offered.tensors()) {
      const at::Tensor& trained = own.tensor(name);
      state.set_tensor("model." + name, tensor);
      if (for_resuming) state.set_tensor(fmt::format("{}.{}", kTrainedPart, name), trained);
    }
  }
  if (const std::string& config = run_.run_options().config; !config.empty())
    state.set_text("config", config);
  return state;
}

std::vector<std::string> RunState::savers() const {
  std::vector<std::string> starts;
  for (const auto& [name, part] : stateful_parts()) {
    const auto* callback = dynamic_cast<const Callback*>(part);
    if (callback != nullptr && callback->role() == Callback::Role::checkpoint)
      starts.push_back(name);
  }
  return starts;
}

State RunState::share_of_rank(const State& all) const {
  State own;
  for (const char* part : {"callbacks", "data", "flags", "module", "precision", "random", "replay"})
    own.set_part(part, all.part(part));
  for (const std::string& saver : savers()) own.erase_part(saver);
  for (const auto& buffer : run_.module().named_buffers()) {
    for (const char* part : {"model", kTrainedPart}) {
      if (const std::string name = fmt::format("{}.{}", part, buffer.key()); all.contains(name))
        own.set_tensor(name, all.tensor(name));
    }
  }
  return own;
}

State RunState::everything() const {
  run_.agree_and_settle("save_checkpoint");
  State state = weights(/*for_resuming=*/true);
  if (const Stateful* fit = run_.status().fit_state) state.merge(fit->state_dict());
  for (const auto& entry : stateful_parts()) {
    const Stateful& part = *entry.second;
    state.set_part(entry.first, run_.blame(part, "state_dict", [&] {
      State own = part.state_dict();
      run_.refuse_stray_step();
      return own;
    }));
  }
  if (run_.group().is_job() && run_.status().fit_state != nullptr) {
    std::vector<State> shares;
    for (const std::string& message : run_.group().gather(
             "the ranks' state", MessageWriter().state(share_of_rank(state)).bytes()))
      shares.push_back(MessageReader(message).state());
    add_ranks(state, shares);
  }
  for (const auto& [name, value] : settings()) state.set_text("settings." + name, value);
  if (!resume_point_ || run_.status().fit_state == nullptr) return state;
  // Going back brings back neither the time spent nor the files that a saver has removed.
  state.merge(
      difference(state, *resume_point_, kResumePoint, [starts = savers()](const std::string& name) {
        return name == "seconds" || std::ranges::any_of(starts, [&](const std::string& start) {
                 return name.starts_with(start + ".");
               });
      }));
  return state;
}

void RunState::write(const fs::path& path, const State& state) {
  run_.refuse_stray_step();
  last_is_behind_ = true;
  if (!run_.is_global_zero()) return;
  const Span span("writing checkpoints");
  if (prepared_folders_.insert(path.parent_path()).second)
    prepare_folder(fs::absolute(path).parent_path());
  const std::string checksum = write_checkpoint(path, state);
  if (state.contains(kBatchesKey) && run_.options().enable_checkpointing)
    remember_checkpoint(run_.run_dir(), path, checksum);
}

void RunState::save(const fs::path& path, bool weights_only) {
  if (health_ != Health::sound && !run_.is_global_zero()) return;
  if (health_ == Health::failed ||
      (health_ == Health::interrupted && !run_.options().enable_checkpointing)) {
    save_after_failure(path);
  } else if (weights_only) {
    // So that rank 0 writes only once the others have seen which names are free.
    if (is_sound()) run_.group().exchange("save_checkpoint");
    write(path, weights(/*for_resuming=*/false));
  } else if (health_ == Health::interrupted) {
    write(path, map_checkpoint(last_checkpoint_in(run_.run_dir())));
  } else if (holds_requests_) {
    requests_.insert(path);
  } else {
    write(path, everything());
  }
}

// The failure may have come halfway through a step: there is nothing to resume from, and any file
// that is there already is worth more than these weights.
void RunState::save_after_failure(fs::path path) {
  while (fs::exists(path))
    path.replace_filename(path.stem().string() + "-after-error" + path.extension().string());
  write(path, weights(/*for_resuming=*/false));
  note(fmt::format("The weights as they stand, with no training state, are in {}", path.string()));
}

void RunState::serve_requests() {
  for (const fs::path& path : std::exchange(requests_, {})) write(path, everything());
}

void RunState::save_last() {
  if (run_.options().enable_checkpointing) write(last_checkpoint_in(run_.run_dir()), everything());
  last_is_behind_ = false;
}

void RunState::mark_resume_point() {
  if (!run_.options().enable_checkpointing || std::exchange(has_resume_point_, true)) return;
  // In a file, it takes no memory, and it outlasts a hook that fails.
  save_last();
  if (run_.is_global_zero()) resume_point_ = map_checkpoint(last_checkpoint_in(run_.run_dir()));
}

void RunState::note_failure(const std::exception& error) {
  health_ =
      dynamic_cast<const Interrupted*>(&error) != nullptr ? Health::interrupted : Health::failed;
}

}  // namespace fulmen::detail
