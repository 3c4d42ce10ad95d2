#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <fulmen/optim/adam.h>
#include <fulmen/optim/update_rules.h>

#include <cmath>

namespace fulmen {
namespace {

constexpr std::array<const char*, 3> kSlots = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};

template <class Options>
void describe_adam(Schema& schema, Options& options, const char* decay_help) {
  schema.field("lr", options.lr, "Learning rate").min(0);
  schema.field("betas", options.betas, "Decay rates of the averages of the gradient and its square")
      .min(0)
      .below(1);
  schema.field("eps", options.eps, "Added to the denominator").min(0);
  schema.field("weight_decay", options.weight_decay, decay_help).min(0);
  schema.field("amsgrad", options.amsgrad, "Divide by the largest average square so far");
  detail::describe_common_options(schema, options.maximize);
}

template <class Options>
void adam_update(const Options& options, bool decoupled, const at::Tensor& parameter,
                 const at::Tensor& raw_gradient, detail::ParameterState& state) {
  const at::Tensor gradient = detail::penalized(
      raw_gradient.to_dense(), parameter, options.maximize, decoupled ? 0 : options.weight_decay);
  if (decoupled && options.weight_decay != 0) parameter.mul_(1 - options.lr * options.weight_decay);

  const auto [beta1, beta2] = options.betas;
  const at::Tensor& mean = state.slot(0, parameter).lerp_(gradient, 1 - beta1);
  at::Tensor square = state.slot(1, parameter).mul_(beta2).addcmul_(gradient, gradient, 1 - beta2);
  if (options.amsgrad) square = state.slot(2, parameter).clamp_min_(square);

  const auto step = static_cast<double>(state.step);
  const at::Tensor denominator =
      square.sqrt().div_(std::sqrt(1 - std::pow(beta2, step))).add_(options.eps);
  parameter.addcdiv_(mean, denominator, -options.lr / (1 - std::pow(beta1, step)));
}

detail::UpdateRule adam_rule(const auto& options, bool decoupled, int64_t count) {
  const auto [beta1, beta2] = options.betas;
  const auto step = static_cast<double>(count);
  return {
      .kind = detail::UpdateRule::Kind::adam,
      .adam = {
          .penalty = detail::Penalty::of(options.maximize, decoupled ? 0 : options.weight_decay),
          .shrink = static_cast<float>(decoupled ? 1 - options.lr * options.weight_decay : 1),
          .mean_share = static_cast<float>(1 - beta1),
          .beta2 = static_cast<float>(beta2),
          .square_share = static_cast<float>(1 - beta2),
          .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step))),
          .eps = static_cast<float>(options.eps),
          .rate = static_cast<float>(options.lr / (1 - std::pow(beta1, step)))}};
}

void adam_fused(const auto& options, bool decoupled, const detail::FusedUpdate& fused) {
  const std::vector<at::Tensor> steps(
      fused.weights.size(),
      at::full({}, fused.step, fused.weights.front().options().dtype(at::kFloat)));
  const auto call = [&](const auto&... arguments) {
    decoupled ? at::_fused_adamw_(arguments...) : at::_fused_adam_(arguments...);
  };
  call(fused.weights, fused.gradients, fused.slots[0], fused.slots[1], fused.slots[2], steps,
       options.lr, options.betas[0], options.betas[1], options.weight_decay, options.eps,
       options.amsgrad, options.maximize, fused.divisor, fused.non_finite);
}

}  // namespace

void AdamOptions::describe(Schema& schema) {
  describe_adam(schema, *this, "L2 penalty");
  schema.field("decoupled_weight_decay", decoupled_weight_decay, "Decay the weights as AdamW does");
}

void AdamWOptions::describe(Schema& schema) {
  describe_adam(schema, *this, "Each step shrinks the weights by lr times this");
}

Adam::Adam(const std::vector<ParameterGroup>& groups, const Options& options)
    : OptimizerWith(groups, options, kSlots) {}

std::array<bool, 3> Adam::slots_in_use(const torch::optim::OptimizerOptions& group) const {
  return {true, true, unpack(group).amsgrad};
}

detail::UpdateRule Adam::rule_for(const torch::optim::OptimizerOptions& group, int64_t step,
                                  bool /*slots_are_new*/) const {
  return adam_rule(unpack(group), unpack(group).decoupled_weight_decay, step);
}

void Adam::update_fused(const torch::optim::OptimizerOptions& group,
                        detail::FusedUpdate& fused) const {
  adam_fused(unpack(group), unpack(group).decoupled_weight_decay, fused);
}

void Adam::update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
                  const at::Tensor& gradient, detail::ParameterState& state) const {
  const Options& options = unpack(group);
  adam_update(options, options.decoupled_weight_decay, parameter, gradient, state);
}

AdamW::AdamW(const std::vector<ParameterGroup>& groups, const Options& options)
    : OptimizerWith(groups, options, kSlots) {}

std::array<bool, 3> AdamW::slots_in_use(const torch::optim::OptimizerOptions& group) const {
  return {true, true, unpack(group).amsgrad};
}

detail::UpdateRule AdamW::rule_for(const torch::optim::OptimizerOptions& group, int64_t step,
                                   bool /*slots_are_new*/) const {
  return adam_rule(unpack(group), /*decoupled=*/true, step);
}

void AdamW::update_fused(const torch::optim::OptimizerOptions& group,
                         detail::FusedUpdate& fused) const {
  adam_fused(unpack(group), /*decoupled=*/true, fused);
}

void AdamW::update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
                   const at::Tensor& gradient, detail::ParameterState& state) const {
  adam_update(unpack(group), /*decoupled=*/true, parameter, gradient, state);
}

}  // namespace fulmen
