#include <ATen/ops/full.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/optim/step_guard.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/optim/lbfgs.h>

namespace fulmen::detail {
namespace {

// Too small to show in a norm, and its square is not 0.
constexpr float kCanaryGradient = 0x1p-60F;

at::Tensor one_value(float value) { return at::full({1, 1}, value, at::kFloat); }

bool is_libtorchs(const torch::optim::Optimizer& optimizer) {
  return std::string_view(typeid(optimizer).name()).starts_with("N5torch5optim");
}

// LBFGS's history has no room for the canary, so its step fails before it moves that.
int64_t evaluations_of_lbfgs(const torch::optim::Optimizer& optimizer) {
  if (optimizer.state().size() != 1) return 0;
  const auto* state =
      dynamic_cast<torch::optim::LBFGSParamState*>(optimizer.state().begin()->second.get());
  return state != nullptr ? state->func_evals() : 0;
}

}  // namespace

// The canary's gradient is made anew for each reader, so that `zero_grad` cannot hide a step.
struct StepGuard::Canary final : torch::autograd::AutogradMeta {
  using AutogradMeta::AutogradMeta;

  at::Tensor& mutable_grad() override {
    was_taken = true;
    return gradient = one_value(kCanaryGradient);
  }
  const at::Tensor& grad() const override {
    was_read = was_taken = true;
    return gradient = one_value(kCanaryGradient);
  }

  // Since the last call. `zero_grad` takes the gradient too, but clears it.
  bool was_used() {
    const at::Tensor taken = std::exchange(gradient, {});
    return std::exchange(was_read, false) || (taken.defined() && taken.item<float>() != 0);
  }

  mutable at::Tensor gradient;
  mutable bool was_read = false;
  mutable bool was_taken = false;
  int64_t evaluations_when_armed = 0;
};

StepGuard::StepGuard(torch::optim::Optimizer& optimizer) : optimizer_(&optimizer) {
  if (auto* builtin = dynamic_cast<BuiltinOptimizer*>(&optimizer)) {
    builtin->report_to(status_);
    return;
  }
  is_users_class_ =
      !is_libtorchs(optimizer) && dynamic_cast<PerParameterState*>(&optimizer) == nullptr;
  // At 0, neither weight decay nor the usual clamps move it.
  parameter_ = one_value(0);
  auto canary = std::make_unique<Canary>(parameter_.unsafeGetTensorImpl(), /*requires_grad=*/true);
  canary_ = canary.get();
  parameter_.unsafeGetTensorImpl()->set_autograd_meta(std::move(canary));
}

bool StepGuard::set_armed(bool armed) const {
  const bool was_armed = std::exchange(status_->is_armed, armed);
  if (armed == was_armed) return was_armed;
  watch_weights(nullptr);
  if (canary_ == nullptr) return was_armed;
  canary_->evaluations_when_armed = evaluations_of_lbfgs(*optimizer_);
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

void StepGuard::watch_weights(const std::vector<NamedParameter>* parameters) const {
  weight_watch_.reset();
  watched_ = parameters;
  if (parameters != nullptr && status_->is_armed && is_users_class_ && optimizer_->state().empty())
    weight_watch_.emplace(*parameters, ScaledGradientGuard::Depth::sampled);
}

bool StepGuard::saw_step() const {
  if (canary_ == nullptr) return status_->has_stepped;
  const bool has_moved = std::exchange(*parameter_.data_ptr<float>(), 0.0F) != 0;
  const bool has_state = optimizer_->state().count(parameter_.unsafeGetTensorImpl()) > 0;
  if (status_->is_armed && evaluations_of_lbfgs(*optimizer_) > canary_->evaluations_when_armed)
    status_->has_stepped = true;
  const bool was_taken = std::exchange(canary_->was_taken, false);
  if (const auto misuse = weight_watch_ ? weight_watch_->first_misuse() : std::nullopt) {
    // Code that has been at the canary went through the optimizer's groups, and is judged below.
    if (misuse->has_moved_weight && !was_taken) {
      status_->has_stepped = true;
      moved_weight_ = misuse->parameter;
    }
    watch_weights(watched_);
  }
  // A step uses the gradient and writes something. A clamp, or a logged norm, does one of the two.
  if (canary_->was_used() && (has_moved || has_state)) status_->has_stepped = true;
  return status_->has_stepped;
}

}  // namespace fulmen::detail
