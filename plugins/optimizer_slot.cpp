#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/profiler.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/plugins/optimizer_slot.h>
#include <fulmen/precision/kernels.h>

#include <algorithm>
#include <bit>
#include <cmath>

namespace fulmen::detail {

OptimizerSlot::OptimizerSlot(const torch::nn::Module& model, torch::optim::Optimizer& owner,
                             size_t number, bool in_own_loop)
    : optimizer(&owner),
      builtin(dynamic_cast<BuiltinOptimizer*>(&owner)),
      index(number),
      may_use_closure(!is_first_order(owner)),
      parameters(trained_parameters(model, owner, number)),
      guard(owner, in_own_loop) {}

void OptimizerSlot::drop_gradients() {
  for (const NamedParameter& parameter : parameters) parameter.tensor.mutable_grad().reset();
  close();
}

bool OptimizerSlot::can_leave_to_update(const MasterWeights& masters) const {
  return builtin != nullptr && !masters.settings().stochastic_rounding &&
         builtin->can_treat_gradients(masters);
}

void OptimizerSlot::unscale(const MasterWeights& masters, double factor, double loss_scale,
                            bool seen) {
  const Span span("unscale and check");
  phase = Phase::unscaled;
  seal.reset();
  // bfloat16 gradients that stay so are rounded by the unscale, which must not depend on who looks.
  const bool rounds = factor != 1 && masters.settings().weights == at::kBFloat16;
  std::vector<double> norms;
  if (!seen && !rounds && can_leave_to_update(masters)) {
    pending.unscale = factor;
    norms = measure_as_scaled(gradient_values(parameters), factor);
  } else {
    show_masters(masters);
    norms = scale_and_measure(gradient_values(parameters), factor);
  }
  outcome = {.optimizer_index = index, .grad_norm = combined_norm(norms), .loss_scale = loss_scale};
  const auto bad = std::ranges::find_if_not(norms, [](double norm) { return std::isfinite(norm); });
  if (bad == norms.end()) return;
  list_judged();
  note_non_finite(bad - norms.begin());
}

void OptimizerSlot::list_judged() {
  judged_.clear();
  for (size_t number = 0; number < parameters.size(); ++number) {
    if (parameters[number].tensor.grad().defined()) judged_.push_back(number);
  }
}

void OptimizerSlot::note_non_finite(size_t gradient) {
  outcome.kind = StepOutcome::Kind::non_finite;
  outcome.reason =
      fmt::format("the gradient of '{}' is not finite", parameters[judged_.at(gradient)].name);
}

void OptimizerSlot::unscale_on_device(const MasterWeights& masters, double factor,
                                      double loss_scale) {
  const Span span("unscale and check");
  phase = Phase::unscaled;
  seal.reset();
  const auto judge =
      builtin->device_kernels(&masters) == Kernels::cuda ? judge_with_cuda : judge_with_aten;
  verdict = judge(gradient_values(parameters), factor, clip.by_value ? 0 : clip.threshold);
  findings_ = Readback(verdict->findings);
  list_judged();
  pending.unscale = factor;
  outcome = {.optimizer_index = index, .loss_scale = loss_scale};
}

void OptimizerSlot::read_verdict() {
  if (!std::exchange(verdict, std::nullopt)) return;
  const std::span<const double> found = findings_.values();
  outcome.grad_norm = found[0];
  if (std::isfinite(outcome.grad_norm)) return;
  note_non_finite(static_cast<size_t>(found[1]));
  builtin->uncount_update();
}

void OptimizerSlot::show_masters(const MasterWeights& masters) {
  if (view) return;
  for (const NamedParameter& parameter : parameters) masters.widen_gradient(parameter.tensor);
  view.emplace(masters, tensors_of(parameters));
  for (const auto& [name, tensor] : parameters) {
    // A sparse gradient was summed in float32 even where its parameter is stepped in bfloat16.
    at::Tensor& gradient = tensor.mutable_grad();
    if (gradient.defined() && gradient.is_sparse())
      gradient = gradient.coalesce().to(tensor.scalar_type());
  }
}

void OptimizerSlot::plan_clip(bool gradients_may_have_changed) {
  if (clip.threshold == 0 || !outcome.applied()) return;
  const Span span("clip");
  if (clip.by_value) {
    pending.limit = clip.threshold;
    return;
  }
  if (verdict) return;
  const double norm = gradients_may_have_changed
                          ? combined_norm(scale_and_measure(gradient_values(parameters), 1))
                          : outcome.grad_norm;
  if (std::isfinite(norm)) {
    pending.clip = clip_factor(norm, clip.threshold);
  } else {
    outcome.kind = StepOutcome::Kind::vetoed;
    outcome.reason = "a hook made the gradients non-finite";
  }
}

void OptimizerSlot::treat_gradients(const MasterWeights& masters) {
  show_masters(masters);
  const GradientTreatment treatment = std::exchange(pending, {});
  if (treatment.is_none()) return;
  const c10::AutoGradMode no_grad(false);
  const std::vector<at::Tensor> gradients = gradient_values(parameters);
  for (const double factor : {treatment.unscale, treatment.clip}) scale_all(gradients, factor);
  if (treatment.limit == GradientTreatment::kNoLimit) return;
  for (const at::Tensor& gradient : gradients) gradient.clamp_(-treatment.limit, treatment.limit);
}

void OptimizerSlot::close() {
  phase = Phase::empty;
  seal.reset();
  view.reset();
  pending = {};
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
