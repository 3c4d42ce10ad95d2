#pragma once

#include <fulmen/core/random.h>
#include <fulmen/plugins/step/step.h>
#include <fulmen/trainer/checkpoint/checkpoint_loader.h>
#include <fulmen/trainer/loops/boundary.h>
#include <fulmen/trainer/loops/evaluation.h>
#include <fulmen/trainer/module_on_device.h>
#include <fulmen/trainer/run/run_context.h>

#include <deque>

namespace fulmen::detail {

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
  /// Much of its config is then in the RunOptions, so a call cannot do without them.
  bool is_an_experiments = false;
};

/// Throws InputError if an option is out of range. See Trainer's constructor.
std::unique_ptr<TrainerParts> make_parts(const TrainerOptions& given);

/// One Trainer call. It builds the parts, gives each the others that it uses, and sets them up and
/// winds them down. Only a Fit, which adds its own parts, and the Context know the whole.
class Run {
 public:
  Run(TrainerParts& parts, Module& users_module, DataModule& data_module, Stage which,
      RunOptions given);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  /// Gives this thread the run's random numbers, device and config.
  ForwardScope enter();
  /// Runs `code` under all of the run's settings. If it throws, the run is wound down, and is over.
  void within(const std::function<void()>& code);
  // Inside that, and around the loop.
  void set_up();
  void tear_down();
  /// Makes the run folder now if the run is to write to it, so that it fails now if it cannot.
  void open_output();
  /// The readers for a validation, a test or a prediction, with the run ready for them.
  Readers prepare_evaluation();

  TrainerParts& trainer;
  Module& module;
  DataModule& data;
  const Stage stage;
  const RunOptions run_options;
  const TrainerOptions& options = trainer.options;
  const Settings settings = settings_of(run_options, options);
  Group& group = *trainer.placement.group;
  const c10::Device device = trainer.placement.device;
  Progress progress = stage == Stage::fit ? Progress() : trainer.last_fit;
  RunContext context{*this};
  // Ahead of the model, which gives the module its masters back before it leaves the device.
  std::optional<ModuleOnDevice> on_device;

  // The step.
  ErrorContext errors{group};
  ManagedModel model;
  OrderGuard guard{model, errors};
  PluginConnector precision{*trainer.precision, model, guard, errors};
  StrategyConnector strategy{trainer.strategy, group, model, guard};
  Backlog backlog{!device.is_cpu()};
  Window window{model, precision, strategy, guard};
  Step step{window, model, precision, strategy, guard, backlog};

  // Logs and hooks.
  MetricLog log{trainer.output, group, device, backlog, progress, window};
  RankSync sync{group, log, backlog, progress, precision, options.handle_signals};
  Dispatcher hooks{module, trainer.callbacks, errors, guard, sync};
  std::unique_ptr<SyncBatchNorm> sync_batch_norm = options.sync_batchnorm && group.size() > 1
                                                       ? std::make_unique<SyncBatchNorm>(group)
                                                       : nullptr;
  ModuleRunner runner{module, device, hooks, precision, sync_batch_norm.get()};
  ReaderFactory readers{trainer.placement, errors};
  EvaluationLoop evaluation{stage, runner, hooks, sync, log, backlog};

  // Checkpoints.
  UserState users{module, data, trainer.callbacks, hooks};
  FrozenWeights frozen;
  CheckpointLoader loader{stage, run_options, options, users, hooks, frozen, group};
  StateCollector collector{users,
                           precision,
                           strategy,
                           guard,
                           frozen,
                           group,
                           {run_options.config, settings, options.default_root_dir}};
  Checkpointer checkpointer{collector, sync, trainer.output, options.enable_checkpointing};
  Boundary boundary{checkpointer, sync, progress, options.save_last_every_n_epochs};

  /// A FitSession sets it, so that its host's calls see the training's random numbers and modes.
  std::function<void(const std::function<void()>&)> as_training = [](const auto& code) { code(); };

 private:
  void show_data_to_module();
  /// A model may have left its weights in its file until it is known which are frozen.
  void settle_weights();
  void lock_root();
  void report_profile();
  void wind_down_after(const std::exception& error);
  /// The file of the batch that a step has failed on, or "".
  std::string source_of_failed_batch() const { return errors.is_in_step() ? runner.source() : ""; }

  /// Set unless the call was given a generator.
  std::optional<ForkedGenerator> forked_;
  std::optional<Profiler> profiler_;
  /// What is left to do at the end, also after a failure.
  std::deque<std::function<void()>> clean_up_;
};

}  // namespace fulmen::detail
