#pragma once

#include <fulmen/core/state.h>
#include <fulmen/plugins/step/plugin_connector.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>
#include <fulmen/trainer/checkpoint/user_state.h>
#include <fulmen/trainer/progress.h>
#include <fulmen/trainer/settings.h>

#include <filesystem>
#include <optional>

namespace fulmen::detail {

/// Reads what a run starts from, `ckpt_path` or `weights_path`, and hands its parts to their owners
/// before the loaders and the optimizers are built.
class CheckpointLoader {
 public:
  CheckpointLoader(Stage stage, const RunOptions& call, const TrainerOptions& options,
                   const UserState& users, Dispatcher& hooks, FrozenWeights& frozen, Group& group)
      : stage_(stage),
        call_(call),
        options_(options),
        users_(users),
        hooks_(hooks),
        frozen_(frozen),
        group_(group) {}

  /// For an evaluation: a checkpoint that has been read already, in place of `ckpt_path`.
  void start_from(FoundCheckpoint checkpoint);
  /// Gives the data module its state ahead of the others.
  void restore_data(const std::optional<std::filesystem::path>& own_run);
  /// Reads the file, and calls `on_load_checkpoint`. The module is not yet cast or moved, so that
  /// hook may still change what it consists of.
  void read(const std::optional<std::filesystem::path>& own_run);
  /// Once the module is cast and on its device.
  void load_weights(const MasterWeights& masters, PluginConnector& precision);
  /// Then the state of the module, the data and the callbacks; for an evaluation, the plugin's too.
  void restore(Progress& progress, Stateful& plugin);
  /// For the fit loop, which takes the rest. Nothing if the run has no checkpoint.
  std::optional<State> take_checkpoint() { return std::exchange(state_, std::nullopt); }

  const std::optional<std::filesystem::path>& ckpt_path() const { return ckpt_path_; }

 private:
  /// Whether there is one. It looks only once.
  bool read_checkpoint(const std::optional<std::filesystem::path>& own_run);
  /// Completes the weights in it from the base, and calls `on_load_checkpoint`.
  void prepare(State& state, const std::filesystem::path& source) const;
  /// Weights that start a run bring along what they were trained on.
  void restore_data_from_weights(const std::filesystem::path& path) const;
  void require_same_start(const State* checkpoint) const;

  Stage stage_;
  const RunOptions& call_;
  const TrainerOptions& options_;
  const UserState& users_;
  Dispatcher& hooks_;
  FrozenWeights& frozen_;
  Group& group_;
  std::optional<State> state_;
  std::optional<std::filesystem::path> ckpt_path_;
  bool has_looked_ = false;
  bool has_restored_data_ = false;
};

}  // namespace fulmen::detail
