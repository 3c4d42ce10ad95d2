#pragma once

#include <fulmen/distributed/sync_batch_norm.h>
#include <fulmen/trainer/checkpoint/checkpoint_loader.h>
#include <fulmen/trainer/checkpoint/checkpointer.h>
#include <fulmen/trainer/hooks/dispatcher.h>
#include <fulmen/trainer/loops/evaluation.h>
#include <fulmen/trainer/module_on_device.h>
#include <fulmen/trainer/run_context.h>

#include <deque>

namespace fulmen::detail {

class Fit;

/// What a Trainer keeps from one call to the next.
struct TrainerParts {
  TrainerOptions options;
  Placement placement;
  std::vector<std::shared_ptr<Callback>> callbacks;
  std::shared_ptr<PrecisionPlugin> precision;
  std::shared_ptr<Strategy> strategy;
  RunOutput output;
  /// Where the last fit ended, which later evaluations are logged at.
  Progress last_fit;
  std::optional<std::filesystem::path> last_fit_folder;
};

/// One Trainer call. It owns the parts that the loops work with, sets them up and winds them down.
class Run {
 public:
  Run(TrainerParts& parts, Module& model, DataModule& data_module, Stage which, RunOptions given);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  /// Runs `code` under the run's settings. If it throws, the run is wound down, and is over.
  void within(const std::function<void()>& code);
  // Inside that, and around the loop.
  void set_up();
  void tear_down();

  /// Makes the run folder now if the run is to write to it, so that it fails now if it cannot.
  void open_output();

  /// The reader's next batch, as the module is to see it.
  std::optional<BatchItem> next_batch(BatchReader& reader);
  Batch prepared(const Batch& batch) const;
  /// Runs the module's step of this name, in the precision's scope.
  void forward(std::string_view function, const auto& code) {
    hooks.invoke(module, function, [&] {
      const ForwardScope scope = step.enter_forward(device);
      code();
    });
  }

  /// What hooks may ask about a fit, also in its `teardown`.
  struct Outline {
    bool has_validation = false;
    std::optional<int64_t> planned_steps;
    int64_t train_batches = 0;
  };
  Outline outline() const;

 private:
  friend class Fit;
  Progress progress_;
  Outline finished_fit_;
  // Ahead of the step, which gives the module its masters back before it leaves the device.
  std::optional<ModuleOnDevice> on_device_;

 public:
  TrainerParts& trainer;
  Module& module;
  DataModule& data;
  const Stage stage;
  const RunOptions run_options;
  const TrainerOptions& options = trainer.options;
  Group& group = *trainer.placement.group;
  const c10::Device device = trainer.placement.device;

  const Progress& progress = progress_;
  RunContext context{*this};
  Step step{*trainer.precision, trainer.strategy, group};
  Backlog backlog{!device.is_cpu()};
  MetricLog log{trainer.output, group, device, backlog, progress, step};
  Boundary boundary{group, log, backlog, options.handle_signals};
  Dispatcher hooks{context, module, trainer.callbacks, step, boundary};
  Checkpointer checkpointer{*this};
  CheckpointLoader loader{*this};
  EvaluationLoop evaluation{*this};
  /// Set if the ranks share batch norm's statistics.
  std::optional<SyncBatchNorm> sync_batch_norm;
  /// Set while there is one.
  Fit* fit = nullptr;
  /// A FitSession sets it, so that its host's calls see the training's random numbers and modes.
  std::function<void(const std::function<void()>&)> as_training = [](const auto& code) { code(); };

 private:
  void show_data_to_module();
  void lock_root();
  void report_profile();
  void wind_down_after(const std::exception& error);
  /// The file of the batch that a step has failed on, or "".
  std::string source_of_failed_batch() const;

  std::optional<Profiler> profiler_;
  /// What is left to do at the end, also after a failure.
  std::deque<std::function<void()>> clean_up_;
  /// Of the latest batch.
  std::string source_;
  const Dataset* source_dataset_ = nullptr;
};

}  // namespace fulmen::detail
