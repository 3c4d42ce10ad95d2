#include <ATen/ops/addmm.h>
#include <ATen/ops/zeros_like.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/muon.h>

#include <cmath>

namespace fulmen {
namespace {

at::Tensor running_average(State& state, const std::string& name, const at::Tensor& parameter) {
  if (!state.contains(name)) state.set_tensor(name, at::zeros_like(parameter));
  return state.tensor(name);
}

// A Newton-Schulz iteration, which moves every singular value towards 1.
at::Tensor orthogonalized(const at::Tensor& matrix, const MuonOptions& options) {
  const auto [a, b, c] = options.ns_coefficients;
  const bool is_tall = matrix.size(0) > matrix.size(1);
  at::Tensor x = (is_tall ? matrix.t() : matrix).to(at::kBFloat16);
  x = x / x.norm().clamp_min(options.eps);
  for (int64_t step = 0; step < options.ns_steps; ++step) {
    const at::Tensor gram = x.mm(x.t());
    x = at::addmm(x, at::addmm(gram, gram, gram, b, c), x, a);
  }
  return is_tall ? x.t() : x;
}

void step_matrix(const at::Tensor& weight, const at::Tensor& gradient, State& state,
                 const MuonOptions& options) {
  const at::Tensor momentum = running_average(state, "momentum_buffer", weight);
  momentum.lerp_(gradient, 1 - options.momentum);
  const at::Tensor direction =
      options.nesterov ? gradient.lerp(momentum, options.momentum) : momentum;
  const auto rows = static_cast<double>(weight.size(0));
  const auto columns = static_cast<double>(weight.size(1));
  const double ratio = options.adjust_lr_fn == "match_rms_adamw"
                           ? 0.2 * std::sqrt(std::max(rows, columns))
                           : std::sqrt(std::max(1.0, rows / columns));
  weight.add_(orthogonalized(direction, options), -options.lr * ratio);
}

void step_by_adamw(const at::Tensor& weight, const at::Tensor& gradient, State& state,
                   const MuonOptions& options) {
  const int64_t step = detail::count_step(state);
  const auto [beta1, beta2] = options.adamw_betas;
  const at::Tensor mean = running_average(state, "exp_avg", weight);
  const at::Tensor square = running_average(state, "exp_avg_sq", weight);
  mean.lerp_(gradient, 1 - beta1);
  square.mul_(beta2).addcmul_(gradient, gradient, 1 - beta2);
  const at::Tensor root = square.sqrt().div_(std::sqrt(1 - std::pow(beta2, step)));
  weight.addcdiv_(mean, root.add_(options.adamw_eps), -options.lr / (1 - std::pow(beta1, step)));
}

}  // namespace

void MuonOptions::describe(Schema& schema) {
  schema.field("lr", lr, "The learning rate").min(0);
  schema.field("weight_decay", weight_decay, "Decoupled weight decay").min(0);
  schema.field("momentum", momentum, "The decay of the gradient's running average").min(0).max(1);
  schema.field("nesterov", nesterov, "Use Nesterov's momentum");
  schema.field("ns_coefficients", ns_coefficients, "Of the Newton-Schulz polynomial");
  schema.field("eps", eps, "The least norm that a direction is divided by").min(0);
  schema.field("ns_steps", ns_steps, "Newton-Schulz iterations").min(0).max(99);
  schema.field("adjust_lr_fn", adjust_lr_fn, "How the rate depends on a matrix's shape")
      .one_of({"original", "match_rms_adamw"});
  schema.field("adamw_betas", adamw_betas, "AdamW's betas, for parameters that are not matrices")
      .min(0)
      .below(1);
  schema.field("adamw_eps", adamw_eps, "AdamW's eps, for those").min(0);
}

void Muon::update(const at::Tensor& parameter, const at::Tensor& gradient, State& state,
                  const Options& options) const {
  if (parameter.is_complex()) throw InputError("Muon takes no complex parameters. Use AdamW.");
  parameter.mul_(1 - options.lr * options.weight_decay);
  const auto rule = parameter.dim() == 2 ? step_matrix : step_by_adamw;
  rule(parameter, gradient, state, options);
}

}  // namespace fulmen
