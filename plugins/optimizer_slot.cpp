#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/plugins/optimizer_slot.h>
#include <fulmen/precision/kernels.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace fulmen::detail {

OptimizerSlot::OptimizerSlot(const torch::nn::Module& model, torch::optim::Optimizer& owner,
                             size_t number)
    : optimizer(&owner),
      index(number),
      may_use_closure(!is_first_order(owner)),
      parameters(trained_parameters(model, owner, number)) {}

void OptimizerSlot::drop_gradients() {
  for (const NamedParameter& parameter : parameters) parameter.tensor.mutable_grad().reset();
  close();
}

void OptimizerSlot::unscale(const MasterWeights& masters, double factor, double loss_scale) {
  phase = Phase::unscaled;
  seal.reset();
  view.emplace(masters, tensors_of(parameters));
  for (const auto& [name, tensor] : parameters) {
    // A sparse gradient was summed in float32 even where its parameter is stepped in bfloat16.
    at::Tensor& gradient = tensor.mutable_grad();
    if (gradient.defined() && gradient.is_sparse())
      gradient = gradient.coalesce().to(tensor.scalar_type());
  }
  const std::vector<Gradient> gradients = gradients_of(parameters);
  const std::vector<double> norms = scale_and_measure(values_of(gradients), factor);
  outcome = {.optimizer_index = index, .grad_norm = combined_norm(norms), .loss_scale = loss_scale};
  const auto bad = std::ranges::find_if(norms, [](double norm) { return !std::isfinite(norm); });
  if (bad != norms.end()) {
    outcome.kind = StepOutcome::Kind::non_finite;
    outcome.reason =
        fmt::format("the gradient of '{}' is not finite", gradients[bad - norms.begin()].name);
  }
}

void OptimizerSlot::close() {
  phase = Phase::empty;
  seal.reset();
  view.reset();
}

void OptimizerSlot::record(int64_t global_step) {
  if (outcome.applied()) {
    ++applied_steps;
    consecutive_skips = 0;
    return;
  }
  ++consecutive_skips;
  // Ever more rarely: a dynamic scale overflows now and then by design.
  if (!std::has_single_bit(static_cast<uint64_t>(++skipped_steps))) return;
  const bool overflowed = outcome.kind == StepOutcome::Kind::non_finite && outcome.loss_scale != 1;
  warn(fmt::format("step {}{} was skipped ({} so far): {}{}.", global_step,
                   index > 0 ? fmt::format(" of optimizer {}", index) : "", skipped_steps,
                   outcome.reason,
                   overflowed ? fmt::format(" at the loss scale {:g}", outcome.loss_scale) : ""));
}

State OptimizerSlot::state_dict() const {
  State state;
  state.set_integer("applied_steps", applied_steps);
  state.set_integer("skipped_steps", skipped_steps);
  state.set_integer("consecutive_skips", consecutive_skips);
  state.set_integer("holds_gradients", phase == Phase::scaled ? 1 : 0);
  return state;
}

void OptimizerSlot::load_state_dict(const State& state) {
  applied_steps = state.integer("applied_steps");
  skipped_steps = state.integer("skipped_steps");
  consecutive_skips = state.integer("consecutive_skips");
  drop_gradients();
  if (state.integer("holds_gradients") != 0) phase = Phase::scaled;
}

}  // namespace fulmen::detail
