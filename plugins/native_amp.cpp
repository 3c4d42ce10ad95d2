#include <fmt/format.h>
#include <fulmen/backend/cuda_rules.h>
#include <fulmen/core/error.h>
#include <fulmen/plugins/native_amp.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/plugins/step/skip_limit.h>
#include <fulmen/precision/kernels.h>

#include <algorithm>

namespace fulmen {
namespace {

void refuse_stray_step(const detail::Step& own, std::string_view call) {
  if (!own.guard.saw_stray_step()) return;
  throw Error(
      fmt::format("before {}, the optimizer has stepped by itself. Expected this plugin's step() "
                  "in place of optimizer.step().",
                  call));
}

}  // namespace

void NativeAmp::enter_forward(ForwardScope& scope) {
  scope.enter<AutocastGuard>(scope.device().type(), autocast_dtype());
  if (detail::settings_of(*this).cuda_rules && scope.device().is_cpu())
    detail::enter_cuda_rules(scope);
}

NativeAmp::NativeAmp(const detail::PrecisionPolicy& policy, const Options& options)
    : PrecisionPlugin(policy, options) {
  // Now, rather than once a loader's thread may be using the dispatcher.
  if (detail::settings_of(*this).cuda_rules) detail::install_cuda_rules();
}

NativeAmp::NativeAmp(const Options& options) : NativeAmp(detail::policy_of("16-mixed"), options) {}

NativeAmp::NativeAmp(const torch::nn::Module& model, torch::optim::Optimizer& optimizer,
                     const Options& options)
    : NativeAmp(options) {
  own_step_ = std::make_unique<detail::Step>(*this, nullptr, detail::Group::alone());
  own_step_->model.attach(model);
  own_step_->set_optimizers({&optimizer}, detail::Step::Mode::own_loop, detail::Kernels::aten);
}

NativeAmp::~NativeAmp() = default;

detail::Step& NativeAmp::checked_step(std::string_view call) {
  if (!own_step_) {
    throw Error(
        fmt::format("{} was called on a NativeAmp made for a Trainer, which makes that call "
                    "itself. For your own loop, construct it from a model and an optimizer.",
                    call));
  }
  refuse_stray_step(*own_step_, call);
  const auto misuse = own_step_->guard.misused_gradient();
  if (!misuse) return *own_step_;
  if (misuse->is_update) {
    throw Error(
        fmt::format("before {}, the loop {} while it was still multiplied by the loss scale. Use "
                    "gradients in the hook of this plugin's step(), where they are true.",
                    call, misuse->text()));
  }
  throw Error(
      fmt::format("before {}, the gradient of '{}' was altered while it was still multiplied by "
                  "the loss scale. Clip with this plugin's clip_grad_norm() or in the hook of "
                  "its step(), and call zero_grad() only after step().",
                  call, misuse->parameter));
}

// A loop that has kept its own backward and step may have cleared its gradients away by now.
void NativeAmp::refuse_plain_steps(const detail::Step& step) {
  std::vector<at::Tensor> weights;
  for (const auto& [name, tensor] : step.update(0).parameters) {
    if (tensor.requires_grad() && !tensor.is_sparse()) weights.push_back(tensor.detach());
  }
  const bool had_plain_backward =
      std::ranges::any_of(step.update(0).parameters, [&](const auto& p) {
        const detail::GradientUse* use = detail::gradient_use(p.tensor);
        return use != nullptr && use->plain_number > plain_gradients_;
      });
  const std::vector<double> before =
      std::exchange(weight_norms_, detail::scale_and_measure(weights, 1));
  plain_gradients_ = detail::plain_gradients();
  if (!had_plain_backward || before.empty() || before == weight_norms_) return;
  throw Error(
      "since the last forward(), the loop has trained by a plain backward() and a step of its own, "
      "with no loss scale and no check for overflows. Expected this plugin's backward() and "
      "step() in their place.");
}

ForwardScope NativeAmp::begin_forward() {
  detail::Step& step = checked_step("forward()");
  // The constructor has always taken a const model, though it is there to be trained.
  if (!std::exchange(has_converted_, true))
    step.convert_module(const_cast<torch::nn::Module&>(step.model.module()));
  if (c10::GradMode::is_enabled()) {
    if (!has_run_backward_) refuse_plain_steps(step);
    has_run_forward_ = true;
  }
  step.model.save_buffers();
  return step.enter_forward(step.model.parameters().front().tensor.device());
}

void NativeAmp::backward(const at::Tensor& loss, double weight, const BackwardOptions& options) {
  detail::Step& step = checked_step("backward()");
  step.guard.refuse_plain_backward(
      "before backward(), the loop",
      "Add the losses up, and pass the sum to this plugin's backward().");
  if (!has_run_forward_ && autocast_dtype() && loss.defined() &&
      detail::was_computed_without_autocast(loss)) {
    throw Error(
        "backward() was given a loss that was computed without autocast. Expected this plugin's "
        "forward() around the forward pass.");
  }
  has_run_backward_ = true;
  step.backward(loss, weight, {.graph = options});
}

void NativeAmp::set_fast_kernels(bool on) { checked_step("set_fast_kernels()").fast_kernels = on; }

double NativeAmp::clip_grad_norm(double max_norm) {
  constexpr std::string_view kCall = "clip_grad_norm()";
  double norm = std::numeric_limits<double>::quiet_NaN();
  checked_step(kCall).with_gradients(
      kCall, [&](Gradients& gradients) { norm = gradients.clip_by_norm(max_norm).item<double>(); });
  return norm;
}

void NativeAmp::clip_grad_value(double max_value) {
  constexpr std::string_view kCall = "clip_grad_value()";
  checked_step(kCall).with_gradients(
      kCall, [&](Gradients& gradients) { gradients.clip_by_value(max_value); });
}

StepOutcome NativeAmp::step(const std::function<void(Gradients&)>& before_step) {
  detail::Step& own = checked_step("step()");
  const auto checked_hook = [&](Gradients& gradients) {
    before_step(gradients);
    refuse_stray_step(own, "the end of step()'s hook");
  };
  own.step(before_step ? checked_hook : detail::Step::Hook(), /*replay=*/{});
  has_run_forward_ = false;
  StepOutcome outcome = own.take_outcomes().front();
  // With no gradients left, a leftover optimizer.step() in the loop does nothing.
  own.zero_grad(0);
  detail::check_skip_limit(own);
  return outcome;
}

}  // namespace fulmen
