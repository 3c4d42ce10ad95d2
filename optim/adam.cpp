#include <fulmen/optim/adam.h>
#include <fulmen/optim/update_kernel.h>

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

template <bool amsgrad>
struct AdamRule {
  AdamRule(const auto& options, bool decoupled, double step)
      : penalty(options.maximize, decoupled ? 0 : options.weight_decay),
        shrink(static_cast<float>(decoupled ? 1 - options.lr * options.weight_decay : 1)),
        mean_share(static_cast<float>(1 - options.betas[0])),
        beta2(static_cast<float>(options.betas[1])),
        square_share(static_cast<float>(1 - options.betas[1])),
        correction(static_cast<float>(1 / std::sqrt(1 - std::pow(options.betas[1], step)))),
        eps(static_cast<float>(options.eps)),
        rate(static_cast<float>(options.lr / (1 - std::pow(options.betas[0], step)))) {}

  [[gnu::always_inline]] float operator()(float weight, float raw_gradient,
                                          const detail::SlotPointers& slots, size_t i) const {
    const float gradient = penalty(raw_gradient, weight);
    const float mean = slots[0][i] += mean_share * (gradient - slots[0][i]);
    float square = slots[1][i] = beta2 * slots[1][i] + square_share * gradient * gradient;
    if constexpr (amsgrad) square = slots[2][i] = slots[2][i] > square ? slots[2][i] : square;
    return weight * shrink - rate * mean / (std::sqrt(square) * correction + eps);
  }

  detail::Penalty penalty;
  float shrink, mean_share, beta2, square_share, correction, eps, rate;
};

void adam_kernel(const auto& options, bool decoupled, const detail::UpdateJob& job) {
  detail::with_constant(options.amsgrad, [&]<class Amsgrad>(Amsgrad) {
    detail::run_update(job,
                       AdamRule<Amsgrad::value>(options, decoupled, static_cast<double>(job.step)));
  });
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

void Adam::update_values(const torch::optim::OptimizerOptions& group,
                         const detail::UpdateJob& job) const {
  const Options& options = unpack(group);
  adam_kernel(options, options.decoupled_weight_decay, job);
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

void AdamW::update_values(const torch::optim::OptimizerOptions& group,
                          const detail::UpdateJob& job) const {
  adam_kernel(unpack(group), /*decoupled=*/true, job);
}

void AdamW::update(const torch::optim::OptimizerOptions& group, const at::Tensor& parameter,
                   const at::Tensor& gradient, detail::ParameterState& state) const {
  adam_update(unpack(group), /*decoupled=*/true, parameter, gradient, state);
}

}  // namespace fulmen
