#pragma once

#include <fulmen/core/state.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>
#include <fulmen/trainer/loops/progress.h>

#include <filesystem>
#include <optional>

namespace fulmen::detail {

class Run;

/// Reads what a run starts from, `ckpt_path` or `weights_path`, and hands its parts to their owners
/// before the loaders and the optimizers are built.
class CheckpointLoader {
 public:
  explicit CheckpointLoader(Run& run) : run_(run) {}

  /// Gives the data module its state ahead of the others.
  void restore_data(const std::optional<std::filesystem::path>& own_run);
  /// Reads the file, and calls `on_load_checkpoint`. The module is not yet cast or moved, so that
  /// hook may still change what it consists of.
  void read(const std::optional<std::filesystem::path>& own_run);
  /// Loads the weights, and then the state of the module, the data and the callbacks.
  void restore(Progress& progress);
  /// For the fit loop, which takes the rest. Nothing if the run has no checkpoint.
  std::optional<State> take_checkpoint() { return std::exchange(state_, std::nullopt); }

  const std::optional<std::filesystem::path>& ckpt_path() const { return ckpt_path_; }
  const FrozenWeights& frozen() const { return frozen_; }

 private:
  /// Whether there is one. It looks only once.
  bool read_checkpoint(const std::optional<std::filesystem::path>& own_run);
  /// Completes the weights in it from the base, and calls `on_load_checkpoint`.
  void prepare(State& state, const std::filesystem::path& source) const;
  /// Weights that start a run bring along what they were trained on.
  void restore_data_from_weights(const std::filesystem::path& path) const;
  void require_same_start(const State* checkpoint) const;
  void restore_listeners(const State& checkpoint) const;
  void restore_for_evaluation(const State& checkpoint) const;

  Run& run_;
  std::optional<State> state_;
  std::optional<std::filesystem::path> ckpt_path_;
  FrozenWeights frozen_;
  bool has_looked_ = false;
  bool has_restored_data_ = false;
};

/// Warns of each key that `left` has state under. `kind` is what such state belongs to.
void warn_of_unclaimed_state(const State& left, const std::string& kind);

}  // namespace fulmen::detail
