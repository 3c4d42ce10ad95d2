#include <ATen/ops/full.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/optim/step_guard.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/optim/lbfgs.h>

namespace fulmen::detail {
namespace {

// The canary's value and its gradient. It is too small to show in a norm, and its square is not 0.
constexpr float kCanaryValue = 0x1p-60F;

at::Tensor canary_tensor() { return at::full({1, 1}, kCanaryValue, at::kFloat); }

// LBFGS may throw at the canary's size before it has written anything, but it counts first.
int64_t lbfgs_evaluations(torch::optim::Optimizer& optimizer) {
  if (!is_lbfgs(optimizer) || optimizer.state().empty()) return 0;
  return dynamic_cast<torch::optim::LBFGSParamState&>(*optimizer.state().begin()->second)
      .func_evals();
}

}  // namespace

// The canary's gradient is made anew for each reader, so that `zero_grad` cannot hide a step.
struct StepGuard::Canary final : torch::autograd::AutogradMeta {
  using AutogradMeta::AutogradMeta;

  at::Tensor& mutable_grad() override { return gradient = canary_tensor(); }
  const at::Tensor& grad() const override {
    was_read = true;
    return gradient = canary_tensor();
  }

  mutable at::Tensor gradient;
  mutable bool was_read = false;
  int64_t version = 0;
  int64_t evaluations = 0;
};

StepGuard::StepGuard(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {
  if (auto* builtin = dynamic_cast<BuiltinOptimizer*>(&optimizer)) {
    builtin->report_to(status_);
    return;
  }
  parameter_ = canary_tensor();
  auto canary = std::make_unique<Canary>(parameter_.unsafeGetTensorImpl(), /*requires_grad=*/true);
  canary_ = canary.get();
  parameter_.unsafeGetTensorImpl()->set_autograd_meta(std::move(canary));
}

bool StepGuard::set_armed(bool armed) const {
  const bool was_armed = std::exchange(status_->is_armed, armed);
  if (canary_ == nullptr || armed == was_armed) return was_armed;
  canary_->evaluations = lbfgs_evaluations(*optimizer_);
  // Last in the first group: no parameter changes its place, and some classes step only that group.
  for (auto& group : optimizer_->param_groups()) {
    if (armed) {
      group.params().push_back(parameter_);
      break;
    }
    std::erase_if(group.params(), [&](const at::Tensor& own) { return own.is_same(parameter_); });
  }
  return was_armed;
}

bool StepGuard::saw_step() const {
  if (canary_ == nullptr) return status_->has_stepped;
  float& value = *parameter_.data_ptr<float>();
  const int64_t version = parameter_._version();
  const bool has_moved = std::exchange(value, kCanaryValue) != kCanaryValue;
  const bool was_written = std::exchange(canary_->version, version) != version || has_moved;
  // A step reads the gradient and writes something. A clamp, or a logged norm, does one of the two.
  if (std::exchange(canary_->was_read, false) &&
      (was_written || lbfgs_evaluations(*optimizer_) != canary_->evaluations ||
       optimizer_->state().count(parameter_.unsafeGetTensorImpl()) > 0))
    status_->has_stepped = true;
  return status_->has_stepped;
}

}  // namespace fulmen::detail
