#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/plugins/native_amp.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/plugins/stepper.h>

namespace fulmen {
namespace {

void refuse_stray_step(const detail::Stepper& stepper, std::string_view call) {
  if (stepper.stray_step() == nullptr) return;
  throw Error(
      fmt::format("before {}, the optimizer has stepped by itself. Expected this plugin's step() "
                  "in place of optimizer.step().",
                  call));
}

}  // namespace

NativeAmp::NativeAmp(const Options& options)
    : PrecisionPlugin(detail::policy_of("16-mixed"), options) {}

NativeAmp::NativeAmp(const torch::nn::Module& model, torch::optim::Optimizer& optimizer,
                     const Options& options)
    : NativeAmp(options) {
  detail::Stepper& stepper = detail::stepper_of(*this);
  stepper.attach(model, {});
  stepper.set_optimizers({&optimizer}, detail::Stepper::Mode::own_loop);
  own_loop_device_ = stepper.parameters().front().tensor.device().type();
}

detail::Stepper& NativeAmp::checked_stepper(std::string_view call) {
  if (!own_loop_device_) {
    throw Error(
        fmt::format("{} was called on a NativeAmp made for a Trainer, which makes that call "
                    "itself. For your own loop, construct it from a model and an optimizer.",
                    call));
  }
  detail::Stepper& stepper = detail::stepper_of(*this);
  refuse_stray_step(stepper, call);
  if (const std::string* name = stepper.altered_gradient()) {
    throw Error(
        fmt::format("before {}, the gradient of '{}' was altered while it was still multiplied by "
                    "the loss scale. Clip with this plugin's clip_grad_norm() or in the hook of "
                    "its step(), and call zero_grad() only after step().",
                    call, *name));
  }
  return stepper;
}

AutocastGuard NativeAmp::begin_forward() {
  checked_stepper("forward()").before_forward();
  return {own_loop_device_.value_or(c10::kCPU), autocast_dtype()};
}

void NativeAmp::backward(const at::Tensor& loss, double weight, const BackwardOptions& options) {
  checked_stepper("backward()").backward(loss, weight, {.graph = options});
}

double NativeAmp::clip_grad_norm(double max_norm) {
  constexpr std::string_view kCall = "clip_grad_norm()";
  double norm = std::numeric_limits<double>::quiet_NaN();
  checked_stepper(kCall).with_gradients(
      kCall, [&](Gradients& gradients) { norm = gradients.clip_by_norm(max_norm).item<double>(); });
  return norm;
}

void NativeAmp::clip_grad_value(double max_value) {
  constexpr std::string_view kCall = "clip_grad_value()";
  checked_stepper(kCall).with_gradients(
      kCall, [&](Gradients& gradients) { gradients.clip_by_value(max_value); });
}

StepOutcome NativeAmp::step(const std::function<void(Gradients&)>& before_step) {
  detail::Stepper& stepper = checked_stepper("step()");
  const auto checked_hook = [&](Gradients& gradients) {
    before_step(gradients);
    refuse_stray_step(stepper, "the end of step()'s hook");
  };
  stepper.step(before_step ? checked_hook : detail::Stepper::Hook(), /*replay=*/{});
  StepOutcome outcome = stepper.take_outcomes().front();
  // With no gradients left, a leftover optimizer.step() in the loop does nothing.
  stepper.zero_grad(0);
  stepper.check_progress();
  return outcome;
}

}  // namespace fulmen
