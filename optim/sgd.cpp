#include <fulmen/core/error.h>
#include <fulmen/optim/sgd.h>
#include <fulmen/optim/update_kernel.h>

namespace fulmen {
namespace {

template <bool with_momentum>
struct SgdRule {
  SgdRule(const SgdOptions& options, bool is_first)
      : penalty(options.maximize, options.weight_decay),
        rate(static_cast<float>(options.lr)),
        momentum(static_cast<float>(options.momentum)),
        share(static_cast<float>(is_first ? 1 : 1 - options.dampening)),
        lookahead(options.nesterov ? momentum : 0) {}

  [[gnu::always_inline]] float operator()(float weight, float gradient,
                                          const detail::SlotPointers& slots, size_t i) const {
    float direction = penalty(gradient, weight);
    if constexpr (with_momentum) {
      const float velocity = slots[0][i] = momentum * slots[0][i] + share * direction;
      direction = lookahead != 0 ? direction + lookahead * velocity : velocity;
    }
    return weight - rate * direction;
  }

  detail::Penalty penalty;
  float rate, momentum, share, lookahead;
};

}  // namespace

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

std::array<bool, 3> SGD::slots_in_use(const torch::optim::OptimizerOptions& group) const {
  return {unpack(group).momentum != 0};
}

void SGD::update_values(const torch::optim::OptimizerOptions& group,
                        const detail::UpdateJob& job) const {
  const Options& options = unpack(group);
  detail::with_constant(options.momentum != 0, [&]<class Momentum>(Momentum) {
    detail::run_update(job, SgdRule<Momentum::value>(options, job.slots_are_new));
  });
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
