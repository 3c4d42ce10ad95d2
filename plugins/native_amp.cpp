#include <fmt/format.h>
#include <fulmen/backend/cuda_rules.h>
#include <fulmen/core/error.h>
#include <fulmen/plugins/native_amp.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/plugins/step/own_loop.h>

namespace fulmen {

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

NativeAmp::NativeAmp(torch::nn::Module& model, torch::optim::Optimizer& optimizer,
                     const Options& options)
    : NativeAmp(options) {
  own_loop_ = std::make_unique<detail::OwnLoop>(*this, model, optimizer);
}

NativeAmp::~NativeAmp() = default;

detail::OwnLoop& NativeAmp::own_loop(std::string_view call) {
  if (own_loop_) return *own_loop_;
  throw Error(
      fmt::format("{} was called on a NativeAmp made for a Trainer, which makes that call "
                  "itself. For your own loop, construct it from a model and an optimizer.",
                  call));
}

ForwardScope NativeAmp::begin_forward() { return own_loop("forward()").enter_forward(); }

void NativeAmp::backward(const at::Tensor& loss, double weight, const BackwardOptions& options) {
  own_loop("backward()").backward(loss, weight, options);
}

double NativeAmp::clip_grad_norm(double max_norm) {
  constexpr std::string_view kCall = "clip_grad_norm()";
  double norm = std::numeric_limits<double>::quiet_NaN();
  own_loop(kCall).with_true_gradients(
      kCall, [&](Gradients& gradients) { norm = gradients.clip_by_norm(max_norm).item<double>(); });
  return norm;
}

void NativeAmp::clip_grad_value(double max_value) {
  constexpr std::string_view kCall = "clip_grad_value()";
  own_loop(kCall).with_true_gradients(
      kCall, [&](Gradients& gradients) { gradients.clip_by_value(max_value); });
}

StepOutcome NativeAmp::step(const std::function<void(Gradients&)>& before_step) {
  return own_loop("step()").step(before_step);
}

void NativeAmp::set_fast_kernels(bool on) { own_loop("set_fast_kernels()").set_fast_kernels(on); }

State NativeAmp::state_dict() const { return own_loop_ ? own_loop_->state_dict() : State(); }

void NativeAmp::load_state_dict(const State& state) {
  if (own_loop_) own_loop_->load_state_dict(state);
}

}  // namespace fulmen
