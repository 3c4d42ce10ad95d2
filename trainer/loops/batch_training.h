#pragma once

#include <fulmen/trainer/loops/fit_plan.h>
#include <fulmen/trainer/manual_module.h>
#include <fulmen/trainer/run.h>

namespace fulmen::detail {

/// Takes a training batch through the stepper, automatically or manually, and calls the hooks on
/// the way.
class BatchTraining : public Stateful {
 public:
  BatchTraining(Run& run, const FitPlan& plan, Optimization& optimization);

  /// Call once the run has its optimizers.
  void begin();

  /// Stages 1 and 2; under manual optimization, whatever the module does. A rank without samples
  /// passes its stand-in over, but a `manual_step` runs on it at no weight: it steps for all.
  Loss run_batch(const Batch& batch, int64_t index);
  /// Ends the window if this batch is its last, and says whether it did.
  bool finish_batch(int64_t index);
  /// The trainer's own columns for that window. Read them from the backlog.
  const Metrics& columns() const { return columns_; }

  /// Under manual optimization a window has no set end to wait for.
  bool is_inside_window() const { return manual_ == nullptr && stepper_.window_is_open(); }

  /// The open window's batches, where an optimizer may ask for them again.
  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  friend class fulmen::ManualOptimization;

  /// The first batch of the window that holds batch `index`, and the one after its last.
  std::pair<int64_t, int64_t> window_of(int64_t index) const;
  /// This rank's samples in the batch, as a part of all ranks' in the window.
  double share_of(int64_t index) const;
  Loss forward_and_backward(const Batch& batch, int64_t index, bool closes_window);
  void open_window();
  void note_rates();
  void take_outcomes(int64_t step, int64_t batches);
  void after_step(const StepOutcome& outcome);
  Metrics columns_of(const std::vector<StepOutcome>& outcomes) const;
  /// Runs a call that the module makes from inside its `manual_step`.
  void from_manual_step(const std::function<void()>& call);

  Run& run_;
  const FitPlan& plan_;
  Optimization& optimization_;
  Stepper& stepper_;
  ManualModule* manual_;
  Stepper::Hook stage_five_;
  /// Each optimizer's rate in this window, from before its schedule moves on.
  std::vector<double> rates_;
  Metrics columns_;
  double manual_share_ = 1;
  bool hooks_may_alter_gradients_ = false;
  std::vector<std::pair<int64_t, Batch>> window_batches_;
  /// Under manual optimization: the batch's last loss, for the progress bar.
  Loss last_loss_;
};

}  // namespace fulmen::detail
