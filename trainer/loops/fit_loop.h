#pragma once

#include <fulmen/trainer/loops/fit_validation.h>
#include <fulmen/trainer/loops/stopping.h>

namespace fulmen::detail {

/// The loop over epochs and batches.
class FitLoop {
 public:
  FitLoop(Run& run, Progress& progress, FitPlan& plan, Optimization& optimization,
          ModuleFlags& flags)
      : training(run, plan, optimization),
        validation(run, plan, training, flags),
        stopping(run, plan),
        run_(run),
        progress_(progress),
        plan_(plan),
        optimization_(optimization) {}

  /// Trains until the fit is done, and returns true. If the reader is waiting for a batch first, it
  /// returns false, and can be called again.
  bool run();
  /// Calls the hooks that end the epoch, where the batches have stopped short of that.
  void cut_epoch_short();
  /// Steps on the batches so far, as at an epoch's end, where a host program has no more.
  void step_open_window();

  /// Goes on from a checkpoint's progress.
  void resume(const State& checkpoint);

  BatchTraining training;
  FitValidation validation;
  Stopping stopping;
  LoopMetrics metrics{/*is_training=*/true};
  /// Whether a hook on any rank may act on a batch's metrics, ahead of the callbacks that save.
  bool batch_end_needs_metrics = true;

 private:
  void start_epoch();
  void train_batch(const BatchItem& item);
  void finish_batch();
  void finish_epoch();
  void end_epoch_in_hooks();

  Run& run_;
  Progress& progress_;
  FitPlan& plan_;
  Optimization& optimization_;
};

}  // namespace fulmen::detail
