#include <fulmen/optim/rmsprop.h>

namespace fulmen {

void RmspropOptions::describe(Schema& schema) {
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
