#include <fulmen/trainer/loops/manual_training.h>

namespace fulmen {

void ManualOptimization::manual_backward(const at::Tensor& loss, std::optional<size_t> optimizer,
                                         const BackwardOptions& options) {
  detail::ManualTraining& training = *training_;
  const ForwardScope outside = training.leave_forward_pass();
  training.refuse_plain_backward();
  training.last_loss_ = loss;
  // The ranks need not make the same backward passes.
  if (!training.is_job_) training.step_.fit_loss_scale(loss);
  training.hooks_.around_backward(loss, [&] {
    training.refuse_plain_backward("on_before_backward");
    training.window_.add_gradients(loss, optimizer, training.share_, options);
  });
}

StepOutcome ManualOptimization::step(size_t optimizer) {
  detail::ManualTraining& training = *training_;
  const ForwardScope outside = training.leave_forward_pass();
  training.refuse_plain_backward();
  training.step_.catch_up();
  StepOutcome outcome = training.step_.step_one(optimizer, training.request_);
  // After a skipped step, the hook may look at the true gradients.
  if (outcome.applied()) {
    training.window_.zero_grad(optimizer);
  } else {
    training.window_.watch_gradients(/*for_hook=*/false);
  }
  training.hooks_.after_step(outcome, training.runner_.module().context().global_step());
  if (!outcome.applied()) training.window_.zero_grad(optimizer);
  return outcome;
}

void ManualOptimization::zero_grad(size_t optimizer) {
  const ForwardScope outside = training_->leave_forward_pass();
  training_->hooks_.before_zero_grad();
  training_->window_.zero_grad(optimizer);
}

namespace detail {

ManualTraining::ManualTraining(ModuleRunner& runner, Window& window, Step& step, OrderGuard& guard,
                               StepHooks& hooks, Step::Request request, bool is_job)
    : runner_(runner),
      window_(window),
      step_(step),
      guard_(guard),
      hooks_(hooks),
      request_(std::move(request)),
      is_job_(is_job) {
  // `step` returns the outcome.
  request_.runs_ahead = false;
}

Loss ManualTraining::run_batch(const BatchItem& item, const Place& place) {
  share_ = place.share;
  window_.before_forward();
  const Batch batch = runner_.training_batch(item).value_or(item.batch);
  step_.catch_up();
  hooks_.note_rates();
  const auto synchronized = runner_.sync_batch_norm(item.has_samples);
  ManualOptimization optimization(*this);
  runner_.forward("manual_step", [&] {
    dynamic_cast<ManualModule&>(runner_.module()).manual_step(batch, item.index, optimization);
  });
  return std::exchange(last_loss_, {});
}

void ManualTraining::end_step(int64_t /*number*/) {
  step_.end([this](const Step::Outcomes& outcomes) { hooks_.at_end_of_step(outcomes); });
}

ForwardScope ManualTraining::leave_forward_pass() {
  guard_.refuse_stray_step();
  guard_.refuse_altered_gradient();
  ForwardScope scope(runner_.device());
  scope.enter<AutocastGuard>(scope.device().type(), std::nullopt);
  intercept(scope, nullptr);
  return scope;
}

// Without a loss scale or other ranks, a plain backward() gives the same gradients.
void ManualTraining::refuse_plain_backward(std::string_view suspect) {
  if (window_.is_scaled() || is_job_)
    guard_.refuse_plain_backward(suspect, "Pass that loss to manual_backward.");
}

}  // namespace detail
}  // namespace fulmen
