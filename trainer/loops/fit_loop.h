#pragma once

#include <fulmen/trainer/logging/step_log.h>
#include <fulmen/trainer/loops/batch_training.h>
#include <fulmen/trainer/loops/fit_validation.h>
#include <fulmen/trainer/loops/optimization.h>

namespace fulmen::detail {

/// The loop over epochs and batches.
class FitLoop {
 public:
  FitLoop(Progress& progress, FitPlan& plan, Stopping& stopping, ModuleRunner& runner,
          BatchTraining& training, FitValidation& validation, Optimization& optimization,
          Dispatcher& hooks, RankSync& sync, MetricLog& log, LoopMetrics& metrics,
          StepLog& step_log, Boundary& boundary);

  /// Trains until the fit is done, and returns true. If the reader is waiting for a batch first, it
  /// returns false, and can be called again.
  bool run();
  /// For a host program that has no more batches: steps on those so far, and ends the epoch.
  void leave();
  /// Goes on from a checkpoint's progress, once the step has its state.
  void resume(const State& checkpoint);

 private:
  void start_epoch();
  void train_batch(const BatchItem& item);
  bool step();
  void note_window();
  void finish_batch();
  void finish_epoch();
  void cut_epoch_short();
  void end_epoch_in_hooks();

  Progress& progress_;
  FitPlan& plan_;
  Stopping& stopping_;
  ModuleRunner& runner_;
  BatchTraining& training_;
  FitValidation& validation_;
  Optimization& optimization_;
  Dispatcher& hooks_;
  RankSync& sync_;
  MetricLog& log_;
  LoopMetrics& metrics_;
  StepLog& step_log_;
  Boundary& boundary_;
  /// Whether a hook on any rank may act on a batch's metrics, ahead of the callbacks that save.
  bool batch_end_needs_metrics_;
  int64_t last_batch_size_ = 1;
};

}  // namespace fulmen::detail
