#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/full.h>
#include <fulmen/optim/adam.h>
#include <fulmen/optim/update_rules.h>

#include <cmath>

namespace fulmen {
namespace {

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

bool is_decoupled(const AdamOptions& options) { return options.decoupled_weight_decay; }
bool is_decoupled(const AdamWOptions& /*options*/) { return true; }

}  // namespace

void AdamOptions::describe(Schema& schema) {
  describe_adam(schema, *this, "L2 penalty");
  schema.field("decoupled_weight_decay", decoupled_weight_decay, "Decay the weights as AdamW does");
}

void AdamWOptions::describe(Schema& schema) {
  describe_adam(schema, *this, "Each step shrinks the weights by lr times this");
}

namespace detail {

template <class Options>
std::array<bool, 3> AdamWith<Options>::slots_in_use(
    const torch::optim::OptimizerOptions& group) const {
  return {true, true, this->unpack(group).amsgrad};
}

template <class Options>
void AdamWith<Options>::update(const torch::optim::OptimizerOptions& group,
                               const at::Tensor& parameter, const at::Tensor& raw_gradient,
                               ParameterState& state) const {
  const Options& options = this->unpack(group);
  const bool decoupled = is_decoupled(options);
  const at::Tensor gradient = penalized(raw_gradient.to_dense(), parameter, options.maximize,
                                        decoupled ? 0 : options.weight_decay);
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

template <class Options>
UpdateRule AdamWith<Options>::rule_for(const torch::optim::OptimizerOptions& group, int64_t count,
                                       bool /*slots_are_new*/) const {
  const Options& options = this->unpack(group);
  const bool decoupled = is_decoupled(options);
  const auto [beta1, beta2] = options.betas;
  const auto step = static_cast<double>(count);
  return {
      .kind = UpdateRule::Kind::adam,
      .adam = {.penalty = Penalty::of(options.maximize, decoupled ? 0 : options.weight_decay),
               .shrink = static_cast<float>(decoupled ? 1 - options.lr * options.weight_decay : 1),
               .mean_share = static_cast<float>(1 - beta1),
               .beta2 = static_cast<float>(beta2),
               .square_share = static_cast<float>(1 - beta2),
               .correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step))),
               .eps = static_cast<float>(options.eps),
               .rate = static_cast<float>(options.lr / (1 - std::pow(beta1, step)))}};
}

template <class Options>
void AdamWith<Options>::update_fused(const torch::optim::OptimizerOptions& group,
                                     FusedUpdate& fused) const {
  const Options& options = this->unpack(group);
  const std::vector<at::Tensor> steps(
      fused.weights.size(),
      at::full({}, fused.step, fused.weights.front().options().dtype(at::kFloat)));
  const auto call = [&](const auto&... arguments) {
    is_decoupled(options) ? at::_fused_adamw_(arguments...) : at::_fused_adam_(arguments...);
  };
  call(fused.weights, fused.gradients, fused.slots[0], fused.slots[1], fused.slots[2], steps,
       options.lr, options.betas[0], options.betas[1], options.weight_decay, options.eps,
       options.amsgrad, options.maximize, fused.divisor, fused.non_finite);
}

template class AdamWith<AdamOptions>;
template class AdamWith<AdamWOptions>;

}  // namespace detail
}  // namespace fulmen
