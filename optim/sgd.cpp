#include <fulmen/core/error.h>
#include <fulmen/optim/sgd.h>

namespace fulmen {

void SgdOptions::describe(Schema& schema) {
  schema.field("lr", lr, "Learning rate").min(0);
  schema.field("momentum", momentum, "Share of the last update that carries over").min(0);
  schema.field("dampening", dampening, "Share of the gradient kept out of the momentum").min(0);
  schema.field("weight_decay", weight_decay, "L2 penalty").min(0);
  schema.field("nesterov", nesterov, "Use Nesterov momentum");
  detail::describe_common_options(schema, maximize);
}

void SgdOptions::check() const {
  if (nesterov && (momentum == 0 || dampening != 0)) {
    throw OptionError("nesterov", "needs a momentum above 0 and a dampening of 0.");
  }
}

SGD::SGD(const std::vector<ParameterGroup>& groups, const Options& options)
    : OptimizerWith(groups, options, {"momentum_buffer"}) {}

void SGD::update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
                 const at::Tensor& gradient, detail::ParameterState& state) const {
  const Options& options = unpack(group);
  at::Tensor direction =
      detail::penalized(gradient, parameter, options.maximize, options.weight_decay);
  if (options.momentum != 0) {
    direction = direction.to_dense();
    // The first gradient is not dampened.
    const double share = state.slots[0].defined() ? 1 - options.dampening : 1;
    const at::Tensor& velocity = state.slot(0, parameter);
    velocity.mul_(options.momentum).add_(direction, share);
    direction = options.nesterov ? direction.add(velocity, options.momentum) : velocity;
  }
  parameter.add_(direction, -options.lr);
}

}  // namespace fulmen
