#pragma once

#include <fulmen/plugins/step/step.h>
#include <fulmen/trainer/hooks/dispatcher.h>
#include <fulmen/trainer/logging/step_log.h>
#include <fulmen/trainer/loops/optimization.h>

namespace fulmen::detail {

/// What surrounds a backward pass and a step in automatic and manual optimization alike: the hooks,
/// the schedules and the logs.
class StepHooks {
 public:
  StepHooks(Dispatcher& hooks, Window& window, OrderGuard& guard, Optimization& optimization,
            StepLog& log, RunOutput& output)
      : hooks_(hooks),
        window_(window),
        guard_(guard),
        optimization_(optimization),
        log_(log),
        output_(output) {}

  /// Has the Step call `on_before_optimizer_step` and the module's clip, if any rank has either.
  Step::Request request(Module& module, Group& group) const;

  /// Runs `pass` between `on_before_backward` and `on_after_backward`.
  void around_backward(const Loss& loss, const std::function<void()>& pass);
  /// Whether that second hook may change gradients. Under a loss scale, that would end the run.
  bool may_alter_gradients() const {
    return hooks_.has_listeners(kAfterBackward) && !window_.is_scaled();
  }
  void before_zero_grad() { hooks_.call(kBeforeZeroGrad); }
  bool has_zero_grad_hook() const { return hooks_.has_listeners(kBeforeZeroGrad); }

  void note_rates() { log_.note_rates(optimization_.rates()); }
  /// For each optimizer that has stepped or skipped in the step of this number.
  void after_step(const StepOutcome& outcome, int64_t number);
  void at_end_of_step(const Step::Outcomes& outcomes) { log_.note_outcomes(outcomes); }

 private:
  Dispatcher& hooks_;
  Window& window_;
  OrderGuard& guard_;
  Optimization& optimization_;
  StepLog& log_;
  RunOutput& output_;
};

}  // namespace fulmen::detail
