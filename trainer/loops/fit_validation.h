#pragma once

#include <fulmen/trainer/checkpoint/module_flags.h>
#include <fulmen/trainer/loops/boundary.h>
#include <fulmen/trainer/loops/evaluation.h>
#include <fulmen/trainer/loops/fit_plan.h>

namespace fulmen::detail {

/// When a fit validates, and what it must keep safe meanwhile.
class FitValidation {
 public:
  FitValidation(const FitPlan& plan, const Progress& progress, EvaluationLoop& evaluation,
                Boundary& boundary, ModuleFlags& flags, StrategyConnector& strategy, Group& group)
      : plan_(plan),
        progress_(progress),
        evaluation_(evaluation),
        boundary_(boundary),
        flags_(flags),
        strategy_(strategy),
        group_(group) {}

  /// Whether this fit validates at all.
  bool is_on() const { return !plan_.val.empty() && evaluation_.has_step(); }
  /// It does, but has not yet.
  bool is_awaited() const { return is_on() && evaluation_.batches_done == 0; }
  bool is_in_this_epoch() const;
  /// After the batch that has just ended. All ranks must call it.
  bool is_due() const;

  void start_clock() { last_end_ = Clock::now(); }
  /// `before_end` comes just ahead of `on_validation_end`.
  void run(const std::function<void()>& before_end);

 private:
  using Clock = std::chrono::steady_clock;

  const FitPlan& plan_;
  const Progress& progress_;
  EvaluationLoop& evaluation_;
  Boundary& boundary_;
  ModuleFlags& flags_;
  StrategyConnector& strategy_;
  Group& group_;
  Clock::time_point last_end_ = Clock::now();
};

}  // namespace fulmen::detail
