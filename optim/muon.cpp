#include <ATen/ops/addmm.h>
#include <ATen/ops/zeros_like.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/muon.h>

#include <cmath>

namespace fulmen {
namespace {

struct MuonGroup final : GroupOptions {
  explicit MuonGroup(const MuonOptions& options) : values(checked(options, "optimizer")) {}

  std::unique_ptr<OptimizerOptions> clone() const override {
    return std::make_unique<MuonGroup>(values);
  }
  double get_lr() const override { return values.lr; }
  void set_lr(double lr) override { values.lr = lr; }
  void set_momentum(double momentum) override { values.momentum = momentum; }
  GroupSettings settings() const override {
    return {values.lr, values.momentum, values.weight_decay};
  }

  MuonOptions values;
};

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
  const int64_t step = state.contains("step") ? state.integer("step") + 1 : 1;
  state.set_integer("step", step);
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

Muon::Muon(const std::vector<ParameterGroup>& groups, const Options& options)
    : Optimizer(std::vector<torch::optim::OptimizerParamGroup>(),
                std::make_unique<MuonGroup>(options)) {
  for (const ParameterGroup& group : groups) {
    Options own = options;
    own.lr = group.lr.value_or(options.lr);
    own.weight_decay = group.weight_decay.value_or(options.weight_decay);
    param_groups_.emplace_back(group.parameters, std::make_unique<MuonGroup>(own));
  }
}

at::Tensor Muon::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_grad(true);
    loss = closure();
  }
  const c10::AutoGradMode no_grad(false);
  for (const auto& group : param_groups_) {
    const Options& options = dynamic_cast<const MuonGroup&>(group.options()).values;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined() || parameter.numel() == 0) continue;
      if (parameter.is_complex()) throw InputError("Muon takes no complex parameters. Use AdamW.");
      parameter.mul_(1 - options.lr * options.weight_decay);
      const auto rule = parameter.dim() == 2 ? step_matrix : step_by_adamw;
      rule(parameter, parameter.grad().to_dense(), states_[parameter.unsafeGetTensorImpl()],
           options);
    }
  }
  return loss;
}

State Muon::state_of(const at::Tensor& parameter) const {
  const auto found = states_.find(parameter.unsafeGetTensorImpl());
  return found != states_.end() ? found->second : State();
}

void Muon::load_state_of(const at::Tensor& parameter, const State& state) {
  State& own = states_[parameter.unsafeGetTensorImpl()] = state;
  for (const auto& [name, value] : state.tensors()) {
    if (name != "step") own.set_tensor(name, at::zeros_like(parameter).copy_(value));
  }
}

}  // namespace fulmen
