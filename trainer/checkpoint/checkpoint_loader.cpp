#include <fmt/format.h>
#include <fulmen/backend/allocator.h>
#include <fulmen/core/console.h>
#include <fulmen/core/formats/torch_file.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/data/built_in_data.h>
#include <fulmen/trainer/checkpoint/checkpoint_loader.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/checkpoint/data_metadata.h>
#include <fulmen/trainer/checkpoint/migration.h>
#include <fulmen/trainer/checkpoint/rank_state.h>
#include <fulmen/trainer/checkpoint/relocation.h>
#include <fulmen/trainer/checkpoint/state_difference.h>
#include <fulmen/trainer/checkpoint/trained_with.h>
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

// Such a buffer is waiting for the first batch to give it a size.
void size_empty_buffers(const Module& module, const State& weights) {
  for (const auto& buffer : module.named_buffers()) {
    if (buffer->numel() == 0 && buffer->layout() == at::kStrided && weights.contains(buffer.key()))
      buffer->set_data(buffer->new_zeros(weights.tensor(buffer.key()).sizes()));
  }
}

}  // namespace

// Each rank reads the file for itself.
void CheckpointLoader::require_same_start(const State* checkpoint) const {
  std::string own = checkpoint == nullptr ? "no checkpoint" : "a checkpoint";
  if (checkpoint != nullptr && checkpoint->contains(kBatchesKey))
    own += fmt::format(" after {} batches", checkpoint->text(kBatchesKey));
  const std::vector<std::string> all = group_.exchange("loading a checkpoint", own);
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (all[rank] == all.front()) continue;
    throw OptionError("ckpt_path", fmt::format("leads rank 0 to {}, but rank {} to {}. Keep the "
                                               "runs on a file system that all nodes share.",
                                               all.front(), rank, all[rank]));
  }
}

void CheckpointLoader::start_from(FoundCheckpoint checkpoint) {
  using enum FixedOption::Kind;
  const std::vector checked = {value, value_for_evaluation, content};
  check_fixed_options(checkpoint.state, users_.module(), "model", checked);
  check_fixed_options(checkpoint.state, users_.data(), "data", checked);
  ckpt_path_ = std::move(checkpoint.path);
  state_ = std::move(checkpoint.state);
  has_looked_ = true;
}

bool CheckpointLoader::read_checkpoint(const std::optional<fs::path>& own_run) {
  const std::optional<fs::path>& wanted = call_.ckpt_path;
  if (!wanted || std::exchange(has_looked_, true)) return ckpt_path_.has_value();
  const bool resumes = stage_ == Stage::fit;
  const fs::path& root = options_.default_root_dir;
  std::vector<fs::path> run_dirs = call_.run_dirs.value_or(version_folders(root));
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
  if (!resumes) {
    const std::string label = found->label();
    start_from(std::move(*found));
    note("Loaded " + label);
    return true;
  }
  using enum FixedOption::Kind;
  check_fixed_options(found->state, users_.module(), "model", {value, content});
  check_fixed_options(found->state, users_.data(), "data", {value, content});
  if (!found->state.contains(kBatchesKey)) {
    throw InputError(
        fmt::format("{}: holds no training state to resume from. Pass it as weights_path.", path));
  }
  State& checkpoint = state_.emplace(state_of_rank(
      with_difference(std::move(found->state), kResumePoint), group_.rank(), group_.size()));
  checkpoint.set_part("model", checkpoint.part(kTrainedPart));
  Relocation::of_checkpoint(path, checkpoint).apply_to(checkpoint);
  migrate(checkpoint);
  note(
      fmt::format("Resuming from {} at step {}", path, checkpoint.integer("progress.global_step")));
  return true;
}

void CheckpointLoader::restore_data(const std::optional<fs::path>& own_run) {
  has_restored_data_ = dynamic_cast<const BuiltInData*>(&users_.data()) != nullptr;
  if (!read_checkpoint(own_run)) {
    const std::optional<fs::path>& weights = call_.weights_path;
    if (weights && has_restored_data_) restore_data_from_weights(*weights);
    return;
  }
  const State saved = has_restored_data_ ? state_of_built_in_data(state_.value(), call_.settings,
                                                                  /*is_ckpt_path=*/true)
                                         : state_.value().part("data");
  if (!saved.empty()) users_.load(users_.data(), saved);
}

void CheckpointLoader::restore_data_from_weights(const fs::path& path) const {
  if (is_torch_file(path)) return;
  const RunOptions& options = call_;
  auto& data = dynamic_cast<BuiltInData&>(users_.data());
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
  } else if (stage_ == Stage::fit) {
    check_fixed_options(checkpoint, data, "data", {content});
    data.load_for_fine_tuning(state);
  } else {
    check_fixed_options(checkpoint, users_.module(), "model", {value, content});
    check_fixed_options(checkpoint, data, "data", {value, value_for_evaluation, content});
    data.load_state_dict(state);
  }
}

void CheckpointLoader::read(const std::optional<fs::path>& own_run) {
  const RunOptions& options = call_;
  warn_if_unused(!options.weights_path && !options.weights_strict, "weights_strict",
                 "without weights_path");
  warn_if_unused(!options.weights_path && !options.weights_prefix.empty(), "weights_prefix",
                 "without weights_path");
  const bool has_checkpoint = read_checkpoint(own_run);
  const bool leaves_out = stage_ == Stage::fit && !options_.save_frozen_weights;
  const bool uses_base = leaves_out || (has_checkpoint && needs_base(state_->part("model")));
  if (options.weights_path && has_checkpoint && !uses_base) {
    note("note: the checkpoint holds the weights, so weights_path is not used.");
  } else if (const auto& path = options.weights_path) {
    State first;
    first.set_part("model", read_weights_from(*path, options.weights_prefix, /*borrows=*/true));
    prepare(first, *path);
    // A base is told by its checksums from before the cast, so that any precision can use it.
    if (uses_base) {
      fulmen::load_weights(users_.module(), first.part("model"), *path, options.weights_strict);
    } else {
      state_ = std::move(first);
    }
  }
  if (has_checkpoint) prepare(*state_, *ckpt_path_);
  if (!leaves_out) return;
  frozen_.note_base(users_.module(), state_.value_or(State()).part("model"));
  warn_if_unused(std::ranges::all_of(users_.module().parameters(), &at::Tensor::requires_grad),
                 "trainer.save_frozen_weights", "while no parameter is frozen");
}

void CheckpointLoader::prepare(State& state, const fs::path& source) const {
  if (const State weights = state.part("model"); needs_base(weights)) {
    state.erase_part("model");
    state.set_part("model", with_base(weights, users_.module(), source));
  }
  hooks_.call(kLoadCheckpoint, state);
  size_empty_buffers(users_.module(), state.part("model"));
}

void CheckpointLoader::load_weights(const MasterWeights& masters, PluginConnector& precision) {
  if (!state_) return;
  // A cast has freed what the file's pages now need.
  if (masters.narrow_type()) release_free_memory();
  const Module& module = users_.module();
  std::vector<at::Tensor> tensors = module.parameters();
  for (const at::Tensor& buffer : module.buffers()) tensors.push_back(buffer);
  if (!masters.settings().master_weights) tensors.clear();
  const Float32View into_the_masters(masters, tensors);
  fulmen::load_weights(module, state_->part("model"),
                       ckpt_path_.value_or(call_.weights_path.value_or("")),
                       /*strict=*/ckpt_path_ || call_.weights_strict);
  precision.load_float32_layers(*state_);
  // The optimizer's state is going to need the room.
  for (const char* part : {"model", kTrainedPart}) state_->erase_part(part);
}

void CheckpointLoader::restore(Progress& progress, Stateful& plugin) {
  std::optional<State> checkpoint = take_checkpoint();
  if (!ckpt_path_ || !checkpoint) return;
  if (const State saved = checkpoint->part("progress"); !saved.empty()) {
    progress.epoch = saved.integer("epoch");
    progress.global_step = saved.integer("global_step");
  }
  const bool resumes = stage_ == Stage::fit;
  users_.restore(*checkpoint, resumes, has_restored_data_ ? &users_.data() : nullptr);

  const Settings saved = checkpoint->part("settings").texts();
  const Settings present = settings_of(call_, options_);
  if (resumes) {
    report_changes(saved, present);
    state_ = std::move(checkpoint);
    return;
  }
  if (!saved.empty()) report_changes(of_the_model(saved), of_the_model(present));
  // A plugin's own state may decide how the model computes.
  const State precision = checkpoint->part("precision");
  if (precision.contains(kPluginKey) && precision.text(kPluginKey) == plugin.state_key())
    users_.load(plugin, precision);
}

}  // namespace fulmen::detail
