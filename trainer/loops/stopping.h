#pragma once

#include <fulmen/core/console.h>
#include <fulmen/trainer/loops/fit_plan.h>
#include <fulmen/trainer/run.h>

namespace fulmen::detail {

/// When a fit ends: at its limit of epochs, steps or time, or on request.
class Stopping {
 public:
  Stopping(Run& run, const FitPlan& plan) : run_(run), progress_(run.progress), plan_(plan) {}

  /// A stop was asked for, and nothing stands in its way.
  bool is_early() const {
    return run_.boundary.stop_requested() && !run_.step.window_is_open() && has_trained_enough();
  }
  /// That, or the last step is done, though the epoch may not be.
  bool is_now() const {
    return is_early() || (plan_.max_steps && progress_.global_step >= *plan_.max_steps);
  }
  bool is_done() const {
    return is_now() || (plan_.max_epochs && progress_.epoch >= *plan_.max_epochs);
  }

  void note_if_put_off() {
    if (run_.boundary.stop_requested() && !has_trained_enough() && !std::exchange(has_noted_, true))
      note("A stop was asked for, but training goes on until min_epochs and min_steps are met.");
  }

  void start_clock() { started_ = std::chrono::steady_clock::now(); }
  Duration elapsed() const { return std::chrono::steady_clock::now() - started_ + earlier_runs; }
  void check_time() {
    if (run_.options.max_time && elapsed() >= *run_.options.max_time) run_.boundary.request_stop();
  }

  Duration earlier_runs{0};

 private:
  bool has_trained_enough() const {
    return progress_.epoch >= run_.options.min_epochs.value_or(0) &&
           progress_.global_step >= run_.options.min_steps.value_or(0);
  }

  Run& run_;
  const Progress& progress_;
  const FitPlan& plan_;
  bool has_noted_ = false;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
};

}  // namespace fulmen::detail
