#pragma once

#include <ATen/core/Generator.h>
#include <fulmen/trainer/module.h>

#include <functional>

namespace fulmen {

namespace detail {
struct ConfigFacts;
}

/// What one Trainer call starts from.
struct RunOptions {
  /// Resumes everything in `fit`; elsewhere, gives the weights. "last" is the newest whole
  /// checkpoint under `default_root_dir`, and "best" the one that ModelCheckpoint ranks first.
  std::optional<std::filesystem::path> ckpt_path;
  /// Starts from the weights in a checkpoint, a safetensors file or a file of `torch.save`.
  std::optional<std::filesystem::path> weights_path;
  /// Builds the optimizer, in place of the module's `configure_optimizers`.
  std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<ParameterGroup>&)>
      optimizer;
  /// Takes the place of the module's schedule.
  std::shared_ptr<LrScheduler> lr_scheduler;
  std::optional<Interval> interval;
  /// Kept as the run's `config.yaml`, and in its checkpoints.
  std::string config;
  /// Options by name, beside the Trainer's own. A resumed run reports those that have changed.
  std::map<std::string, std::string> settings;
  /// False loads those of `weights_path` that fit by name and shape, and lists the rest.
  bool weights_strict = true;
  /// Loads only the names in `weights_path` that start with this, such as "model.", without it.
  std::string weights_prefix;
  /// False has `predict` keep nothing, for a callback that writes the predictions as they come.
  bool return_predictions = true;
  /// The run folders in which "last" and "best" look, newest first. Unset, all under the root.
  std::optional<std::vector<std::filesystem::path>> run_dirs;
  /// True lets a fit succeed though it ends with non-finite weights, or has skipped most steps for
  /// non-finite values, as a search for the learning rate does.
  bool may_diverge = false;
  /// The groups that `optimizer` is built on, in place of the module's `parameter_groups`.
  std::function<std::vector<ParameterGroup>(const Module&)> parameter_groups;
  /// The call's random numbers on the CPU. Unset, they go on from those of `seed_everything`.
  std::optional<at::Generator> generator;
  /// Internal.
  std::shared_ptr<const detail::ConfigFacts> config_facts;
};

}  // namespace fulmen
