#pragma once

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/fit_session.h>
#include <fulmen/trainer/logger.h>
#include <fulmen/trainer/module.h>

#include <functional>

namespace fulmen {

namespace detail {
struct TrainerParts;

/// Loaders that a Trainer was given without a data module.
class GivenLoaders : public DataModule {
 public:
  GivenLoaders(const std::optional<DataLoader>& train, std::vector<DataLoader> others)
      : train_(train), others_(std::move(others)) {}

  std::optional<DataLoader> train_dataloader() override { return train_; }
  std::optional<DataLoader> val_dataloader() override { return first_other(); }
  std::optional<DataLoader> test_dataloader() override { return first_other(); }
  std::optional<DataLoader> predict_dataloader() override { return first_other(); }
  std::vector<DataLoader> val_dataloaders() override { return others_; }

 private:
  std::optional<DataLoader> first_other() const {
    return others_.empty() ? std::nullopt : std::optional(others_.front());
  }

  std::optional<DataLoader> train_;
  std::vector<DataLoader> others_;
};

}  // namespace detail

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
};

/// Runs a module's steps and hooks over its data.
class Trainer {
 public:
  /// Throws InputError if an option is out of range. With several `devices` and no launcher, it
  /// starts this program again as that many workers, and exits with their status when they end.
  explicit Trainer(const TrainerOptions& options = {});
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// Each fit counts from step 0, unless it resumes, and gets a run folder of its own.
  /// Returns the latest value of every metric. On SIGTERM, SIGINT or SIGUSR1 it finishes the
  /// window, saves, and throws Interrupted.
  Metrics fit(Module& module, DataModule& data, const RunOptions& run = {});
  Metrics fit(Module& module, const DataLoader& train, const std::optional<DataLoader>& val = {},
              const RunOptions& run = {});
  /// With several validation loaders, as in `std::vector{first, second}`. Being a template keeps a
  /// plain `{}` for the function above.
  template <std::same_as<std::vector<DataLoader>> Loaders>
  Metrics fit(Module& module, const DataLoader& train, const Loaders& val,
              const RunOptions& run = {}) {
    detail::GivenLoaders data(train, val);
    return fit(module, data, run);
  }

  /// Begins a fit that your program feeds batch by batch. Of `data`, only the validation is used.
  /// The module and the data must outlive the session.
  FitSession start_fit(Module& module, const RunOptions& run = {});
  FitSession start_fit(Module& module, DataModule& data, const RunOptions& run = {});

  // These write into the folder of this Trainer's last fit, if there was one.
  Metrics validate(Module& module, DataModule& data, const RunOptions& run = {});
  Metrics validate(Module& module, const DataLoader& loader, const RunOptions& run = {});
  Metrics test(Module& module, DataModule& data, const RunOptions& run = {});
  Metrics test(Module& module, const DataLoader& loader, const RunOptions& run = {});
  /// The predictions are on the CPU. Every rank gets all of them, in order.
  std::vector<Batch> predict(Module& module, DataModule& data, const RunOptions& run = {});
  std::vector<Batch> predict(Module& module, const DataLoader& loader, const RunOptions& run = {});

  /// The `version_N` folder, once something has been written to it.
  std::optional<std::filesystem::path> run_dir() const;

 private:
  // Shared with a FitSession, which may outlive this.
  std::shared_ptr<detail::TrainerParts> parts_;
};

}  // namespace fulmen
