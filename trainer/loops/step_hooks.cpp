#include <fulmen/trainer/loops/step_hooks.h>

namespace fulmen::detail {

Step::Request StepHooks::request(Module& module, Group& group) const {
  const auto all_run_ahead = [this](const auto& hook) {
    return std::ranges::all_of(hooks_.listeners(hook),
                               [](const auto& listener) { return listener.hooks->runs_ahead(); });
  };
  const bool waits = !all_run_ahead(kBeforeOptimizerStep) || !all_run_ahead(kAfterOptimizerStep) ||
                     (has_own_clipping(module) && !module.runs_ahead());
  Step::Request request{.runs_ahead = !group.any("the hooks that wait", waits)};

  const bool module_clips = optimization_.module_clips();
  if (!group.any("the hooks of the step",
                 module_clips || hooks_.has_listeners(kBeforeOptimizerStep)))
    return request;
  request.hook = [this, &module, module_clips](Gradients& gradients) {
    hooks_.call(kBeforeOptimizerStep, gradients);
    if (!module_clips || gradients.step_is_skipped()) return;
    hooks_.invoke(module, "configure_gradient_clipping",
                  [&] { module.configure_gradient_clipping(module.context(), gradients); });
  };
  return request;
}

void StepHooks::around_backward(const Loss& loss, const std::function<void()>& pass) {
  hooks_.call(kBeforeBackward, loss);
  pass();
  if (!hooks_.has_listeners(kAfterBackward)) return;
  window_.watch_gradients(/*for_hook=*/true);
  hooks_.call(kAfterBackward);
  // That hook may change gradients as it likes, where they are not scaled.
  guard_.allow_plain_backward();
  window_.watch_gradients(/*for_hook=*/false);
}

void StepHooks::after_step(const StepOutcome& outcome, int64_t number) {
  if (!outcome.applied()) output_.write_skip(outcome, number);
  hooks_.call(kAfterOptimizerStep, outcome);
  if (outcome.applied()) optimization_.advance_step(outcome.optimizer_index);
}

}  // namespace fulmen::detail
