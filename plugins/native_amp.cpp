#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/plugins/native_amp.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/plugins/skip_limit.h>
#include <fulmen/precision/cuda_rules.h>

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
  own_step_->set_optimizers({&optimizer}, detail::Step::Mode::own_loop, detail::Kernels::usual);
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
  if (const std::string* name = own_step_->guard.altered_gradient()) {
    throw Error(
        fmt::format("before {}, the gradient of '{}' was altered while it was still multiplied by "
                    "the loss scale. Clip with this plugin's clip_grad_norm() or in the hook of "
                    "its step(), and call zero_grad() only after step().",
                    call, *name));
  }
  return *own_step_;
}

ForwardScope NativeAmp::begin_forward() {
  detail::Step& step = checked_step("forward()");
  // The constructor has always taken a const model, though it is there to be trained.
  if (!std::exchange(has_converted_, true))
    step.convert_module(const_cast<torch::nn::Module&>(step.model.module()));
  step.model.save_buffers();
  return step.enter_forward(step.model.parameters().front().tensor.device());
}

void NativeAmp::backward(const at::Tensor& loss, double weight, const BackwardOptions& options) {
  checked_step("backward()").backward(loss, weight, {.graph = options});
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
  StepOutcome outcome = own.take_outcomes().front();
  // With no gradients left, a leftover optimizer.step() in the loop does nothing.
  own.zero_grad(0);
  detail::check_skip_limit(own);
  return outcome;
}

}  // namespace fulmen
