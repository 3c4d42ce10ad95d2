#include <ATen/ops/_fused_sgd.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/sgd.h>
#include <fulmen/optim/update_rules.h>

namespace fulmen {

void SGDOptions::describe(Schema& schema) {
  schema.field("lr", lr, "Learning rate").min(0);
  schema.field("momentum", momentum, "Share of the last update that carries over").min(0);
  schema.field("dampening", dampening, "Share of the gradient kept out of the momentum").min(0);
  schema.field("weight_decay", weight_decay, "L2 penalty").min(0);
  schema.field("nesterov", nesterov, "Use Nesterov momentum");
  detail::describe_common_options(schema, maximize);
}

void detail::check_nesterov(bool nesterov, double momentum, double dampening) {
  if (nesterov && (momentum == 0 || dampening != 0)) {
    throw OptionError("nesterov", "needs a momentum above 0 and a dampening of 0.");
  }
}

SGD::SGD(const std::vector<ParameterGroup>& groups, const Options& options)
    : OptimizerWith(groups, options, {"momentum_buffer"}) {
  detail::warn_if_unused(options.dampening != 0 && options.momentum == 0, "SGD's dampening",
                         "without momentum");
}

std::array<bool, 3> SGD::slots_in_use(const torch::optim::OptimizerOptions& group) const {
  return {unpack(group).momentum != 0};
}

detail::UpdateRule SGD::rule_for(const torch::optim::OptimizerOptions& group, int64_t /*step*/,
                                 bool slots_are_new) const {
  const Options& options = unpack(group);
  return {.kind = detail::UpdateRule::Kind::sgd,
          .sgd = {.penalty = detail::Penalty::of(options.maximize, options.weight_decay),
                  .rate = static_cast<float>(options.lr),
                  .momentum = static_cast<float>(options.momentum),
                  .share = static_cast<float>(slots_are_new ? 1 : 1 - options.dampening),
                  .lookahead = static_cast<float>(options.nesterov ? options.momentum : 0)}};
}

void SGD::update_fused(const torch::optim::OptimizerOptions& group,
                       detail::FusedUpdate& fused) const {
  const Options& options = unpack(group);
  at::_fused_sgd_(fused.weights, fused.gradients, fused.slots[0], options.weight_decay,
                  options.momentum, options.lr, options.dampening, options.nesterov,
                  options.maximize, /*is_first_step=*/fused.slots_are_new, fused.divisor,
                  fused.non_finite);
}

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
