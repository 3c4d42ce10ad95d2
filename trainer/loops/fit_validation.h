#pragma once

#include <fulmen/trainer/checkpoint/module_flags.h>
#include <fulmen/trainer/loops/batch_training.h>

namespace fulmen::detail {

/// When a fit validates, and what it must keep safe meanwhile.
class FitValidation {
 public:
  FitValidation(Run& run, const FitPlan& plan, const BatchTraining& training, ModuleFlags& flags)
      : run_(run), plan_(plan), training_(training), flags_(flags) {}

  /// Whether this fit validates at all.
  bool is_on() const { return !plan_.val.empty() && run_.evaluation.has_step(); }
  /// It does, but has not yet.
  bool is_awaited() const { return is_on() && run_.evaluation.batches_done == 0; }
  bool is_in_this_epoch() const;
  /// After the batch that has just ended. All ranks must call it.
  bool is_due() const;

  void start_clock() { last_end_ = Clock::now(); }
  /// `before_end` comes just ahead of `on_validation_end`.
  void run(const std::function<void()>& before_end);

 private:
  using Clock = std::chrono::steady_clock;

  Run& run_;
  const FitPlan& plan_;
  const BatchTraining& training_;
  ModuleFlags& flags_;
  Clock::time_point last_end_ = Clock::now();
  Duration last_duration_ = Duration::max();
};

}  // namespace fulmen::detail
