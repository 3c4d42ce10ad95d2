#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_addcmul.h>
#include <ATen/ops/_foreach_div.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_sqrt.h>
#include <ATen/ops/_foreach_sub.h>
#include <fulmen/optim/rmsprop.h>
#include <fulmen/optim/update_rules.h>

#include <cmath>

namespace fulmen {

void RMSpropOptions::describe(Schema& schema) {
  schema.field("lr", lr, "Learning rate").min(0);
  schema.field("alpha", alpha, "Decay rate of the average squared gradient").min(0).max(1);
  schema.field("eps", eps, "Added to the denominator").min(0);
  schema.field("weight_decay", weight_decay, "L2 penalty").min(0);
  schema.field("momentum", momentum, "Share of the last update that carries over").min(0);
  schema.field("centered", centered, "Divide by the gradient's variance, not its mean square");
  detail::describe_common_options(schema, maximize);
}

RMSprop::RMSprop(const std::vector<ParameterGroup>& groups, const Options& options)
    : OptimizerWith(groups, options, {"square_avg", "grad_avg", "momentum_buffer"}) {}

std::array<bool, 3> RMSprop::slots_in_use(const torch::optim::OptimizerOptions& group) const {
  return {true, unpack(group).centered, unpack(group).momentum != 0};
}

detail::UpdateRule RMSprop::rule_for(const torch::optim::OptimizerOptions& group, int64_t /*step*/,
                                     bool /*slots_are_new*/) const {
  const Options& options = unpack(group);
  return {.kind = detail::UpdateRule::Kind::rmsprop,
          .rmsprop = {.penalty = detail::Penalty::of(options.maximize, options.weight_decay),
                      .rate = static_cast<float>(options.lr),
                      .alpha = static_cast<float>(options.alpha),
                      .share = static_cast<float>(1 - options.alpha),
                      .eps = static_cast<float>(options.eps),
                      .momentum = static_cast<float>(options.momentum)}};
}

// ATen has no fused RMSprop, so each change is worked out apart, and made only if all is finite.
void RMSprop::update_fused(const torch::optim::OptimizerOptions& group,
                           detail::FusedUpdate& fused) const {
  const Options& options = unpack(group);
  const auto& [squares, means, velocities] = fused.slots;
  fused.divide_gradients();
  std::vector<at::Tensor> direction = at::_foreach_mul(fused.gradients, options.maximize ? -1 : 1);
  if (options.weight_decay != 0) at::_foreach_add_(direction, fused.weights, options.weight_decay);
  fused.subtract(squares, at::_foreach_addcmul(squares, direction, direction, -1),
                 1 - options.alpha);
  if (options.centered)
    fused.subtract(means, at::_foreach_sub(means, direction), 1 - options.alpha);
  const std::vector<at::Tensor> denominators = at::_foreach_sqrt(
      options.centered ? at::_foreach_addcmul(squares, means, means, -1) : squares);
  at::_foreach_add_(denominators, options.eps);
  at::_foreach_div_(direction, denominators);
  if (options.momentum != 0) {
    fused.subtract(velocities, at::_foreach_add(direction, velocities, options.momentum - 1), -1);
    direction = velocities;
  }
  fused.subtract(fused.weights, direction, options.lr);
}

void RMSprop::update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
                     const at::Tensor& raw_gradient, detail::ParameterState& state) const {
  const Options& options = unpack(group);
  const at::Tensor gradient =
      detail::penalized(raw_gradient.to_dense(), parameter, options.maximize, options.weight_decay);
  at::Tensor spread = state.slot(0, parameter);
  spread.mul_(options.alpha).addcmul_(gradient, gradient, 1 - options.alpha);
  if (options.centered) {
    const at::Tensor& mean = state.slot(1, parameter).lerp_(gradient, 1 - options.alpha);
    spread = spread.addcmul(mean, mean, -1);
  }
  const at::Tensor denominator = spread.sqrt().add_(options.eps);
  if (options.momentum == 0) {
    parameter.addcdiv_(gradient, denominator, -options.lr);
    return;
  }
  const at::Tensor& velocity = state.slot(2, parameter);
  velocity.mul_(options.momentum).addcdiv_(gradient, denominator);
  parameter.add_(velocity, -options.lr);
}

}  // namespace fulmen
