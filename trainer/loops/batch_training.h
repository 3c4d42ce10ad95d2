#pragma once

#include <fulmen/trainer/loops/fit_plan.h>
#include <fulmen/trainer/manual_module.h>
#include <fulmen/trainer/optimization.h>
#include <fulmen/trainer/run.h>

namespace fulmen::detail {

/// Takes a training batch through the Step, automatically or manually, and calls the hooks on the
/// way.
class BatchTraining {
 public:
  BatchTraining(Run& run, const FitPlan& plan, Optimization& optimization);

  /// Gives the step the clips that it can apply itself, and the hooks that it has to call.
  void set_up_clipping();

  /// The forward and the backward pass; under manual optimization, whatever the module does. A rank
  /// without samples passes its stand-in over, but a `manual_step` runs on it at no weight.
  Loss run_batch(const BatchItem& item);
  /// Steps if this batch is the last of its window, and says whether a window has ended.
  bool step_if_due(const BatchItem& item);
  /// Has the hooks, the schedules and the logs learn how that window's step went, now or later.
  void report_step();
  /// Writes the row of the window that has ended, if it `is_due`.
  void log_window(bool is_due);
  /// As `Context::forward_training_data`.
  bool forward_epoch();

  /// Under manual optimization a window has no set end to wait for.
  bool is_inside_window() const { return manual_ == nullptr && step_.window_is_open(); }

  /// The open window's batches, where an optimizer may ask for them again.
  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  friend class fulmen::ManualOptimization;

  struct Replayed {
    int64_t index;
    Batch batch;
    /// As BatchReader has it: 0 for a dummy batch.
    double share;
  };

  bool ends_window(const BatchItem& item) const;
  /// The item's batch. Nothing for a dummy batch that no other rank needs this one to run.
  std::optional<Batch> batch_to_run(const BatchItem& item) const;
  /// While the result lives, batch norm is synchronized, if it is to be.
  std::optional<Assignment<std::optional<bool>>> syncing(bool has_samples) const;
  Loss forward_and_backward(const Replayed& part, bool ends_window);
  void backward(const Loss& loss, const std::function<void()>& pass);
  void open_window();
  /// Throws if a plain `backward()` has left a gradient that would be lost or wrongly weighted.
  void refuse_plain_backward(std::string_view suspect = "");
  void note_rates();
  void after_step(const StepOutcome& outcome, int64_t step);
  Metrics columns_of(const std::vector<StepOutcome>& outcomes) const;
  /// Runs a call that the module makes from inside its `manual_step`.
  void from_manual_step(const std::function<void()>& call);

  Run& run_;
  const FitPlan& plan_;
  Optimization& optimization_;
  Step& step_;
  ManualModule* manual_;
  Step::Hook before_step_;
  /// Each optimizer's rate in this window, from before its schedule moves on.
  std::vector<double> rates_;
  /// The trainer's own columns for the latest window.
  Metrics columns_;
  double share_ = 1;
  std::vector<Replayed> window_batches_;
  /// Under manual optimization: the batch's last loss, for the progress bar.
  Loss last_loss_;
};

}  // namespace fulmen::detail
