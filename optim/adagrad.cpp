#include <fulmen/optim/adagrad.h>
#include <fulmen/optim/optimizer.h>

namespace fulmen {

void AdagradOptions::describe(Schema& schema) {
  schema.field("lr", lr, "Learning rate").min(0);
  schema.field("lr_decay", lr_decay, "The rate is divided by 1 plus this for each earlier step")
      .min(0);
  schema.field("weight_decay", weight_decay, "L2 penalty").min(0);
  schema
      .field("initial_accumulator_value", initial_accumulator_value,
             "Where the sum of squared gradients starts")
      .min(0);
  schema.field("eps", eps, "Added to the denominator").min(0);
  detail::describe_common_options(schema, maximize);
}

void Adagrad::update(const at::Tensor& parameter, const at::Tensor& raw_gradient, State& state,
                     const Options& options) const {
  if (!state.contains("sum")) {
    state.set_tensor("sum", at::zeros_like(parameter));
    detail::as_real(state.tensor("sum")).fill_(options.initial_accumulator_value);
  }
  const auto earlier_steps = static_cast<double>(detail::count_step(state) - 1);
  const at::Tensor gradient = detail::as_real(
      detail::penalized(raw_gradient, parameter, options.maximize, options.weight_decay));
  const at::Tensor sum = detail::as_real(state.tensor("sum")).addcmul_(gradient, gradient);
  detail::as_real(parameter).addcdiv_(gradient, sum.sqrt().add_(options.eps),
                                      -options.lr / (1 + earlier_steps * options.lr_decay));
}

}  // namespace fulmen
