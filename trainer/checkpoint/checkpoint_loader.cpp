#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/formats/torch_file.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/checkpoint/data_metadata.h>
#include <fulmen/trainer/checkpoint/rank_state.h>
#include <fulmen/trainer/checkpoint/relocation.h>
#include <fulmen/trainer/checkpoint/state_difference.h>
#include <fulmen/trainer/checkpoint/trained_with.h>
#include <fulmen/trainer/run.h>
#include <fulmen/trainer/weights.h>

namespace fulmen::detail {

namespace fs = std::filesystem;

namespace {

// Weights may well fit a model that computes something else with them.
Settings of_the_model(Settings settings) {
  std::erase_if(settings, [](const auto& entry) {
    return !entry.first.starts_with("model.") && !entry.first.ends_with(".tokenizer");
  });
  return settings;
}

bool loads_state(const Stateful& owner) {
  return overrides(owner, Stateful(), &Stateful::load_state_dict);
}

// Such a buffer is waiting for the first batch to give it a size.
void size_empty_buffers(const Module& module, const State& weights) {
  for (const auto& buffer : module.named_buffers()) {
    if (buffer->numel() == 0 && buffer->layout() == at::kStrided && weights.contains(buffer.key()))
      buffer->set_data(buffer->new_zeros(weights.tensor(buffer.key()).sizes()));
  }
}

// Callbacks of one class are numbered in the order of the list, which may have changed since. Those
// whose state has an "identity" find their own by that; the others take the rest in order.
void match_by_identity(std::vector<std::pair<std::string, Stateful*>>& parts, const State& saved) {
  std::map<std::string, std::vector<size_t>> by_class;
  for (size_t index = 0; index < parts.size(); ++index) {
    const std::string& key = parts[index].first;
    if (key.starts_with("callbacks.")) by_class[key.substr(0, key.rfind('.') + 1)].push_back(index);
  }
  for (auto& [start, members] : by_class) {
    std::vector<std::string> keys;
    while (saved.contains(fmt::format("{}{}.identity", start, keys.size())))
      keys.push_back(start + std::to_string(keys.size()));
    if (keys.empty()) continue;
    const size_t saved_count = keys.size();
    std::erase_if(members, [&](size_t index) {
      const State own = parts[index].second->state_dict();
      const auto key = std::ranges::find_if(keys, [&](const std::string& candidate) {
        return own.contains("identity") &&
               saved.text(candidate + ".identity") == own.text("identity");
      });
      if (key == keys.end()) return false;
      parts[index].first = *key;
      keys.erase(key);
      return true;
    });
    for (size_t place = 0; place < members.size(); ++place) {
      parts[members[place]].first =
          place < keys.size() ? keys[place] : start + std::to_string(saved_count + place);
    }
  }
}

}  // namespace

void warn_of_unclaimed_state(const State& left, const std::string& kind) {
  std::set<std::string> keys;
  const auto add_keys = [&](const auto& entries) {
    for (const auto& [name, value] : entries) keys.insert(name.substr(0, name.find('.')));
  };
  add_keys(left.tensors());
  add_keys(left.texts());
  for (const std::string& key : keys) {
    warn(printable(fmt::format(
        "the checkpoint holds the state of a {} '{}', which this run does not have. If you have "
        "renamed the class, override its state_key to return the old name.",
        kind, key)));
  }
}

// Each rank reads the file for itself.
void CheckpointLoader::require_same_start(const State* checkpoint) const {
  std::string own = checkpoint == nullptr ? "no checkpoint" : "a checkpoint";
  if (checkpoint != nullptr && checkpoint->contains(kBatchesKey))
    own += fmt::format(" after {} batches", checkpoint->text(kBatchesKey));
  const std::vector<std::string> all = run_.group.exchange("loading a checkpoint", own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all.front()) continue;
    throw OptionError("ckpt_path", fmt::format("leads rank 0 to {}, but rank {} to {}. Keep the "
                                               "runs on a file system that all nodes share.",
                                               all.front(), rank, all[rank]));
  }
}

bool CheckpointLoader::read_checkpoint(const std::optional<fs::path>& own_run) {
  const std::optional<fs::path>& wanted = run_.run_options.ckpt_path;
  if (!wanted || std::exchange(has_looked_, true)) return ckpt_path_.has_value();
  const bool resumes = run_.stage == Stage::fit;
  const fs::path& root = run_.options.default_root_dir;
  std::vector<fs::path> run_dirs = run_.run_options.run_dirs.value_or(version_folders(root));
  if (own_run && *wanted == "best") run_dirs.insert(run_dirs.begin(), *own_run);
  auto found =
      find_checkpoint(*wanted, run_dirs, resumes ? Contents::all : Contents::for_evaluation);
  require_same_start(found ? &found->state : nullptr);
  const char* whose = run_dirs.size() < version_folders(root).size() ? " of this config" : "";
  if (!found && resumes && *wanted == "last") {
    note(fmt::format("There is no checkpoint{} under {} yet, so the run starts afresh.", whose,
                     root.string()));
    return false;
  }
  if (!found) {
    throw OptionError(
        "ckpt_path",
        fmt::format("is '{}', but {} holds no checkpoint{}. Fit first, or name a file.",
                    wanted->string(), root.string(), whose));
  }
  const std::string path = ckpt_path_.emplace(found->path).string();
  if (!resumes) refuse_fallback(*found);
  for (const std::string& problem : found->passed_over) warn(printable(problem));
  if (!found->passed_over.empty())
    warn(fmt::format("falling back to the newest whole checkpoint, {}", path));
  using enum FixedOption::Kind;
  const auto checked =
      resumes ? std::vector{value, content} : std::vector{value, value_for_evaluation, content};
  check_fixed_options(found->state, run_.module, "model", checked);
  check_fixed_options(found->state, run_.data, "data", checked);
  if (!resumes) {
    note("Loaded " + found->label());
    state_ = std::move(found->state);
    return true;
  }
  if (!found->state.contains(kBatchesKey)) {
    throw InputError(
        fmt::format("{}: holds no training state to resume from. Pass it as weights_path.", path));
  }
  State& checkpoint =
      state_.emplace(state_of_rank(with_difference(std::move(found->state), kResumePoint),
                                   run_.context.global_rank(), run_.context.world_size()));
  checkpoint.set_part("model", checkpoint.part(kTrainedPart));
  Relocation::of_checkpoint(path, checkpoint).apply_to(checkpoint);
  note(
      fmt::format("Resuming from {} at step {}", path, checkpoint.integer("progress.global_step")));
  return true;
}

void CheckpointLoader::restore_data(const std::optional<fs::path>& own_run) {
  has_restored_data_ = dynamic_cast<const BuiltInData*>(&run_.data) != nullptr;
  if (!read_checkpoint(own_run)) {
    const std::optional<fs::path>& weights = run_.run_options.weights_path;
    if (weights && has_restored_data_) restore_data_from_weights(*weights);
    return;
  }
  const State saved =
      has_restored_data_
          ? state_of_built_in_data(state_.value(), run_.run_options.settings, /*is_ckpt_path=*/true)
          : state_.value().part("data");
  if (!saved.empty())
    run_.hooks.invoke(run_.data, "load_state_dict", [&] { run_.data.load_state_dict(saved); });
}

void CheckpointLoader::restore_data_from_weights(const fs::path& path) const {
  if (is_torch_file(path)) return;
  const RunOptions& options = run_.run_options;
  auto& data = dynamic_cast<BuiltInData&>(run_.data);
  const SafetensorsFile file(path);
  State checkpoint;
  try {
    checkpoint = is_checkpoint(file) ? State() : data_of_metadata(file.metadata());
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}: {}", path.string(), error.what()));
  }
  if (is_checkpoint(file)) checkpoint = detail::read_checkpoint(file, Contents::data);
  if (checkpoint.empty()) return;
  const State state = state_of_built_in_data(checkpoint, options.settings, /*is_ckpt_path=*/false);
  using enum FixedOption::Kind;
  if (!options.weights_strict || !options.weights_prefix.empty()) {
    data.load_split(state);
  } else if (run_.stage == Stage::fit) {
    check_fixed_options(checkpoint, data, "data", {content});
    data.load_for_fine_tuning(state);
  } else {
    check_fixed_options(checkpoint, run_.module, "model", {value, content});
    check_fixed_options(checkpoint, data, "data", {value, value_for_evaluation, content});
    data.load_state_dict(state);
  }
}

void CheckpointLoader::read(const std::optional<fs::path>& own_run) {
  const RunOptions& options = run_.run_options;
  warn_if_unused(!options.weights_path && !options.weights_strict, "weights_strict",
                 "without weights_path");
  warn_if_unused(!options.weights_path && !options.weights_prefix.empty(), "weights_prefix",
                 "without weights_path");
  const bool has_checkpoint = read_checkpoint(own_run);
  const bool leaves_out = run_.stage == Stage::fit && !run_.options.save_frozen_weights;
  const bool uses_base = leaves_out || (has_checkpoint && needs_base(state_->part("model")));
  if (options.weights_path && has_checkpoint && !uses_base) {
    note("note: the checkpoint holds the weights, so weights_path is not used.");
  } else if (const auto& path = options.weights_path) {
    State first;
    first.set_part("model", read_weights(*path, options.weights_prefix));
    prepare(first, *path);
    // A base is told by its checksums from before the cast, so that any precision can use it.
    if (uses_base) {
      load_weights(run_.module, first.part("model"), *path, options.weights_strict);
    } else {
      state_ = std::move(first);
    }
  }
  if (has_checkpoint) prepare(*state_, *ckpt_path_);
  if (!leaves_out) return;
  frozen_.note_base(run_.module, state_.value_or(State()).part("model"));
  warn_if_unused(std::ranges::all_of(run_.module.parameters(), &at::Tensor::requires_grad),
                 "trainer.save_frozen_weights", "while no parameter is frozen");
}

void CheckpointLoader::prepare(State& state, const fs::path& source) const {
  if (const State weights = state.part("model"); needs_base(weights)) {
    state.erase_part("model");
    state.set_part("model", with_base(weights, run_.module, source));
  }
  run_.hooks.call(kLoadCheckpoint, state);
  size_empty_buffers(run_.module, state.part("model"));
}

void CheckpointLoader::restore(Progress& progress) {
  const RunOptions& options = run_.run_options;
  const Module& module = run_.module;
  if (state_) {
    std::vector<at::Tensor> tensors = module.parameters();
    for (const at::Tensor& buffer : module.buffers()) tensors.push_back(buffer);
    const Float32View into_the_masters(run_.step.model.masters(), tensors);
    load_weights(module, state_->part("model"),
                 ckpt_path_.value_or(options.weights_path.value_or("")),
                 /*strict=*/ckpt_path_ || options.weights_strict);
  }
  if (!run_.options.save_frozen_weights) frozen_.note_start(run_.context.weights());
  if (!ckpt_path_ || !state_) {
    state_.reset();
    return;
  }
  if (const State saved = state_->part("progress"); !saved.empty())
    progress = {.epoch = saved.integer("epoch"), .global_step = saved.integer("global_step")};
  restore_listeners(*state_);
  const Settings saved = state_->part("settings").texts();
  if (run_.stage == Stage::fit) {
    report_changes(saved, run_.checkpointer.settings());
    return;
  }
  if (!saved.empty())
    report_changes(of_the_model(saved), of_the_model(run_.checkpointer.settings()));
  restore_for_evaluation(*state_);
  state_.reset();
}

void CheckpointLoader::restore_listeners(const State& checkpoint) const {
  const bool resumes = run_.stage == Stage::fit;
  State left = checkpoint;
  auto parts = run_.checkpointer.stateful_parts();
  match_by_identity(parts, checkpoint);
  for (const auto& entry : parts) {
    Stateful& owner = *entry.second;
    const State own = checkpoint.part(entry.first);
    left.erase_part(entry.first);
    if (own.empty() || (&owner == &run_.data && has_restored_data_)) continue;
    if (resumes && !loads_state(owner)) {
      throw InputError(fmt::format(
          "the checkpoint holds '{}', but {} has no load_state_dict to take it. Override that, or "
          "take only the weights with weights_path.",
          entry.first, class_name(typeid(owner))));
    }
    run_.hooks.invoke(owner, "load_state_dict", [&] { owner.load_state_dict(own); });
  }
  // An evaluation has no need of the callbacks that trained.
  if (resumes) warn_of_unclaimed_state(left.part("callbacks"), "callback");
}

void CheckpointLoader::restore_for_evaluation(const State& checkpoint) const {
  // A plugin's own state may decide how the model computes. There is no window to go on with.
  State precision = checkpoint.part("precision");
  precision.erase_part("window");
  precision.erase_part("buffers_before_window");
  precision.set_integer("window_open", 0);
  PrecisionPlugin& plugin = run_.step.plugin;
  // Early checkpoints name the base class for every precision of fulmen's own.
  const std::string key = precision.contains(kPluginKey) ? precision.text(kPluginKey) : "";
  if (key == plugin.state_key() || (key == "PrecisionPlugin" && run_.options.plugins.empty()))
    run_.hooks.invoke(plugin, "load_state_dict", [&] { plugin.load_state_dict(precision); });
}

}  // namespace fulmen::detail
