#include <fulmen/optim/rmsprop.h>
#include <fulmen/optim/update_kernel.h>

#include <cmath>

namespace fulmen {
namespace {

template <bool centered, bool with_momentum>
struct RmspropRule {
  explicit RmspropRule(const RmspropOptions& options)
      : penalty(options.maximize, options.weight_decay),
        rate(static_cast<float>(options.lr)),
        alpha(static_cast<float>(options.alpha)),
        share(static_cast<float>(1 - options.alpha)),
        eps(static_cast<float>(options.eps)),
        momentum(static_cast<float>(options.momentum)) {}

  [[gnu::always_inline]] float operator()(float weight, float raw_gradient,
                                          const detail::SlotPointers& slots, size_t i) const {
    const float gradient = penalty(raw_gradient, weight);
    float spread = slots[0][i] = alpha * slots[0][i] + share * gradient * gradient;
    if constexpr (centered) {
      const float mean = slots[1][i] += share * (gradient - slots[1][i]);
      spread -= mean * mean;
    }
    float direction = gradient / (std::sqrt(spread) + eps);
    if constexpr (with_momentum) direction = slots[2][i] = momentum * slots[2][i] + direction;
    return weight - rate * direction;
  }

  detail::Penalty penalty;
  float rate, alpha, share, eps, momentum;
};

}  // namespace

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

std::array<bool, 3> RMSprop::slots_in_use(const torch::optim::OptimizerOptions& group) const {
  return {true, unpack(group).centered, unpack(group).momentum != 0};
}

void RMSprop::update_values(const torch::optim::OptimizerOptions& group,
                            const detail::UpdateJob& job) const {
  const Options& options = unpack(group);
  detail::with_constant(options.centered, [&]<class Centered>(Centered) {
    detail::with_constant(options.momentum != 0, [&]<class Momentum>(Momentum) {
      detail::run_update(job, RmspropRule<Centered::value, Momentum::value>(options));
    });
  });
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
