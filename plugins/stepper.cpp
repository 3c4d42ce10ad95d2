#include <ATen/ops/full.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/profiler.h>
#include <fulmen/core/random.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/plugins/stepper.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/kernels.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

using Kind = StepOutcome::Kind;

// Leaves an optimizer's step from inside its closure.
struct StepAbandoned : std::exception {};

[[noreturn]] void out_of_order(std::string_view call, std::string_view expected) {
  throw Error(fmt::format("{} was called out of order. Expected {}.", call, expected));
}

void check_loss(const at::Tensor& loss) {
  if (!loss.defined() || loss.numel() != 1) {
    throw Error(fmt::format("the loss holds {} values. Reduce it to one, as with mean().",
                            loss.defined() ? loss.numel() : 0));
  }
  if (!loss.requires_grad()) {
    throw Error(
        "the loss depends on no parameter. Check that it is not detached, that it is not computed "
        "under NoGradGuard, and that some parameter is not frozen.");
  }
}

// Autograd can leave two parameters with one gradient's memory, which would then be unscaled twice.
void unshare_gradients(const std::vector<NamedParameter>& parameters) {
  for (const NamedParameter& parameter : parameters) {
    at::Tensor& gradient = parameter.tensor.mutable_grad();
    if (gradient.defined() && gradient.has_storage() && gradient.storage().use_count() > 1)
      gradient = gradient.clone();
  }
}

AutocastGuard without_autocast(const OptimizerSlot& slot) {
  return {slot.parameters.front().tensor.device().type(), std::nullopt};
}

}  // namespace

void Stepper::refuse_inside_hook(std::string_view call) const {
  if (in_hook_) out_of_order(call, "the hook to return: the step follows by itself");
}

void Stepper::before_forward() {
  if (!std::exchange(buffers_taken_, true)) buffers_.take(buffers_of(*model_));
}

void Stepper::open_window() {
  if (window_open_) return;
  refresh_parameters();
  for (const NamedParameter& parameter : parameters_) parameter.tensor.mutable_grad().reset();
  for (OptimizerSlot& slot : slots_) slot.phase = Phase::scaled;
  window_ = {};
  window_open_ = true;
  arm_guards();
}

// Between the windows of an own loop there are no gradients for a step to use, and the loop may
// save or load its optimizer, which a canary would upset.
void Stepper::arm_guards() {
  for (const OptimizerSlot& slot : slots_)
    slot.guard.set_armed(mode_ != Mode::own_loop || window_open_ || slot.builtin != nullptr);
}

const OptimizerSlot* Stepper::stray_step() const {
  for (const OptimizerSlot& slot : slots_) {
    if (slot.guard.saw_step()) return &slot;
  }
  return nullptr;
}

void Stepper::backward(const at::Tensor& loss, double weight, const Part& part) {
  refuse_inside_hook("backward()");
  if (slots_.front().phase == Phase::unscaled) {
    out_of_order("backward()", "step(): the gradients are unscaled, so no more can be added");
  }
  if (!std::isfinite(weight) || weight < 0) {
    throw Error(
        fmt::format("a loss has the weight {}. Give it one that is finite and 0 or more.", weight));
  }
  const bool passed_over = !loss.defined() || weight == 0;
  if (!passed_over) check_loss(loss);
  open_window();
  if (passed_over) return;
  if (std::ranges::any_of(slots_, &OptimizerSlot::may_use_closure))
    window_.add_loss(loss.item<double>(), weight);
  widen_gradients();
  const double factor = window_.add(weight, part.share, parameters_);
  if (part.may_be_sent && setting_.group->is_job()) {
    begin_reduction(parameters_);
    reduction_->follow_backward();
  }
  run_backward(loss, factor, {}, part.graph);
  if (reduction_) reduction_->send_rest();
}

void Stepper::manual_backward(const at::Tensor& loss, std::optional<size_t> only_for, double share,
                              const BackwardOptions& options) {
  refuse_inside_hook("manual_backward()");
  check_loss(loss);
  std::vector<at::Tensor> targets;
  if (only_for) {
    targets = tensors_of(slot(*only_for).parameters);
    std::erase_if(targets, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
  }
  for (OptimizerSlot& slot : slots_) {
    if (slot.index == only_for.value_or(slot.index)) slot.phase = Phase::scaled;
  }
  window_open_ = true;
  window_ = {};
  if (std::ranges::any_of(slots_, &OptimizerSlot::may_use_closure))
    window_.add_loss(loss.item<double>(), 1);
  // No targets would mean all of them, so an optimizer that is frozen whole gets no pass.
  if (only_for && targets.empty()) return;
  widen_gradients();
  run_backward(loss, window_.add(1, 1, parameters_) * share, targets, options);
}

// Only before they are added to, rescaled or read: the update takes 16-bit gradients as they are.
void Stepper::widen_gradients() {
  for (const NamedParameter& parameter : parameters_) masters_.widen_gradient(parameter.tensor);
}

void Stepper::run_backward(const at::Tensor& loss, double factor,
                           const std::vector<at::Tensor>& only_for,
                           const BackwardOptions& options) {
  const Span span("backward");
  const AutocastGuard no_autocast(loss.device().type(), std::nullopt);
  const c10::AutoGradMode with_grad(true);
  // A 16-bit loss could not hold its own scaled value.
  const auto times = [&](const auto& multiplier) {
    return loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat)).mul(multiplier);
  };
  const double known = scaler_.scale() * factor;
  const at::Tensor scaled = scale_on_device_.defined() ? times(scale_on_device_.mul(factor))
                            : known != 1               ? times(known)
                                                       : loss;
  scaled.backward({}, options.retain_graph, options.create_graph,
                  only_for.empty() ? std::nullopt : std::optional<at::TensorList>(only_for));
  unshare_gradients(parameters_);
  seal();

  for (const auto& [name, tensor] : untrained_) {
    if (mode_ == Mode::own_loop || !tensor.grad().defined() ||
        std::exchange(warned_of_untrained_, true))
      continue;
    warn(
        fmt::format("'{}' gets gradients, but no optimizer trains it. Freeze it, or give it to an "
                    "optimizer from the start: frozen parameters may be listed too.",
                    name));
  }
}

void Stepper::seal_for_hook() {
  // A hook that divides a float16 gradient by the scale would round small values to 0.
  widen_gradients();
  seal_to(Seal::Depth::full);
}

void Stepper::seal() {
  // No sample can be had from a GPU without waiting, which only the automatic loop avoids.
  const bool on_gpu = !parameters_.front().tensor.is_cpu();
  seal_to(on_gpu && mode_ != Mode::automatic ? Seal::Depth::full : Seal::Depth::sampled);
}

void Stepper::seal_to(Seal::Depth depth) {
  for (OptimizerSlot& slot : slots_) {
    if (slot.phase == Phase::scaled && scaler_.is_active())
      slot.seal.emplace(slot.parameters, depth);
  }
}

const std::string* Stepper::altered_gradient() const {
  for (const OptimizerSlot& slot : slots_) {
    if (const std::string* name = slot.seal ? slot.seal->first_altered() : nullptr) return name;
  }
  return nullptr;
}

bool Stepper::can_decide_on_device() const {
  return window_.has_gradients() && !settings_.cast.stochastic_rounding &&
         std::ranges::all_of(slots_, [this](const OptimizerSlot& slot) {
           return slot.builtin != nullptr && slot.builtin->device_kernels(&masters_);
         });
}

// All before any hook, so that whichever gradient a hook reads is true.
void Stepper::unscale_all(bool seen) {
  if (mode_ == Mode::own_loop) refresh_parameters();
  reduce(parameters_);
  const bool on_device = !seen && can_decide_on_device();
  const double factor = window_.has_gradients() ? window_.unscale_factor(scaler_.scale()) : 1;
  for (OptimizerSlot& slot : slots_) {
    if (on_device) {
      slot.unscale_on_device(masters_, factor, scaler_.scale());
    } else {
      slot.unscale(masters_, factor, scaler_.scale(), seen);
    }
    if (window_.has_gradients()) continue;
    slot.outcome.kind = Kind::vetoed;
    slot.outcome.reason = "every batch in the window was passed over";
  }
  for (const NamedParameter& parameter : untrained_) masters_.widen_gradient(parameter.tensor);
  scale_all(gradient_values(untrained_), factor);
}

void Stepper::stage_five(OptimizerSlot& slot, const Hook& hook) {
  if (hook && slot.outcome.applied()) {
    const AutocastGuard no_autocast = without_autocast(slot);
    in_hook_ = true;
    const auto leave_hook = c10::make_scope_exit([this] { in_hook_ = false; });
    Gradients gradients(slot.parameters, slot.index);
    hook(gradients);
    if (gradients.veto_) {
      slot.outcome.kind = Kind::vetoed;
      slot.outcome.reason = *gradients.veto_;
    }
    agree_on_stage_five(slot);
  }
  slot.plan_clip(/*gradients_may_have_changed=*/hook != nullptr);
  // The next optimizer's hook may read this one's gradients.
  const bool read_next = hook && slots_.size() > 1;
  if (!slot.outcome.applied() || read_next || (slot.view && !slot.can_leave_to_update(masters_)))
    slot.treat_gradients(masters_);
}

void Stepper::with_gradients(std::string_view call, const Hook& hook) {
  refuse_inside_hook(call);
  if (!window_open_) out_of_order(call, "backward(): there are no new gradients");
  if (slots_.front().phase == Phase::scaled) unscale_all(/*seen=*/hook != nullptr);
  for (OptimizerSlot& slot : slots_) stage_five(slot, hook);
}

void Stepper::step(const Hook& before_step, const Replay& replay) {
  with_gradients("step()", before_step);
  // Closed first, so that an optimizer that throws halfway is not stepped again.
  window_open_ = false;
  for (OptimizerSlot& slot : slots_)
    apply(slot, before_step, slots_.size() == 1 ? replay : Replay());
  end_window();
}

void Stepper::zero_grad(size_t optimizer) {
  refuse_inside_hook("zero_grad()");
  slots_[slot(optimizer).index].drop_gradients();
  seal();
}

StepOutcome Stepper::manual_step(size_t optimizer, const Hook& before_step) {
  refuse_inside_hook("step()");
  OptimizerSlot& stepping = slots_[slot(optimizer).index];
  if (stepping.phase != Phase::scaled) {
    out_of_order(fmt::format("step({})", optimizer),
                 "manual_backward(): this optimizer has no new gradients");
  }
  reduce(stepping.parameters);
  stepping.unscale(masters_, 1 / scaler_.scale(), scaler_.scale(), /*seen=*/before_step != nullptr);
  for (const NamedParameter& parameter : untrained_) parameter.tensor.mutable_grad().reset();
  // Optimizers may share a parameter here, so the others' seals wait until this one is done.
  for (OptimizerSlot& other : slots_) other.seal.reset();
  stage_five(stepping, before_step);
  apply(stepping, before_step, {});
  stepping.outcome.applied() ? zero_grad(optimizer) : seal();
  return stepping.outcome;
}

// Stage 6: the only place where an optimizer is stepped.
void Stepper::apply(OptimizerSlot& slot, const Hook& before_step, const Replay& replay) {
  const Span span("optimizer step");
  const auto close = c10::make_scope_exit([&] {
    slot.close();
    arm_guards();
  });
  if (slot.outcome.applied()) {
    slot.guard.set_armed(false);
    const AutocastGuard no_autocast = without_autocast(slot);
    const WeightCopy start(slot.may_use_closure ? tensors_of(slot.parameters)
                                                : std::vector<at::Tensor>());
    bool evaluated = true;
    const auto closure = [&] {
      // The window's own passes are the first evaluation, unless the optimizer has moved already.
      if (!std::exchange(evaluated, false) || start.differs())
        evaluate_again(slot, before_step, replay);
      return at::scalar_tensor(window_.mean_loss(), at::kDouble);
    };
    try {
      if (slot.view && slot.pending.is_none()) {
        slot.optimizer->step(slot.may_use_closure ? torch::optim::Optimizer::LossClosure(closure)
                                                  : nullptr);
      } else {
        // In the other modes, the gradients are dropped before anyone could read them.
        slot.builtin->update_all(&masters_, slot.pending, slot.verdict ? &*slot.verdict : nullptr,
                                 /*keeps_gradients=*/mode_ == Mode::automatic);
      }
      if (settings_.cast.stochastic_rounding && slot.view)
        slot.view->round_stochastically(mix(slot.applied_steps, slot.index));
    } catch (const StepAbandoned&) {
      start.restore();
      // Its history holds half a step by now.
      slot.optimizer->state().clear();
    }
  }
  if (slot.verdict) return;
  slot.record(windows_);
  outcomes_.push_back(slot.outcome);
}

// Stages 1 to 5 once more, at the weights that the optimizer is trying.
void Stepper::evaluate_again(OptimizerSlot& slot, const Hook& before_step, const Replay& replay) {
  if (!replay) {
    throw Error(
        "the optimizer evaluates the loss again inside its step. That works only under a Trainer, "
        "with automatic optimization and no second optimizer.");
  }
  const double first_norm = slot.outcome.grad_norm;
  const c10::AutoGradMode with_grad(true);
  slot.close();
  open_window();
  replay();
  with_gradients("step()", before_step);
  window_open_ = false;
  slot.guard.set_armed(false);
  if (!slot.outcome.applied()) throw StepAbandoned();
  slot.outcome.grad_norm = first_norm;
}

bool Stepper::end_window() {
  const bool is_queued = step_is_queued();
  if (outcomes_.empty() && !is_queued) return false;
  is_queued ? buffers_.repair_without_waiting() : buffers_.repair();
  broadcast_buffers();
  window_open_ = buffers_taken_ = false;
  ended_with_gradients_ = window_.has_gradients();
  if (is_queued && scaler_.settings().dynamic) choose_scale_on_device();
  return true;
}

// The host works out both scales that may follow, so the scaler's rule is written only once.
void Stepper::choose_scale_on_device() {
  const auto scale_after = [this](bool overflowed) {
    GradScaler next = scaler_;
    next.update(overflowed);
    return next.scale();
  };
  scale_on_device_ = at::full({}, scale_after(false), slots_.front().verdict->clip.options());
  for (const OptimizerSlot& slot : slots_)
    scale_on_device_.masked_fill_(slot.verdict->non_finite.ne(0), scale_after(true));
}

std::vector<StepOutcome> Stepper::take_outcomes() {
  for (OptimizerSlot& slot : slots_) {
    if (!slot.verdict) continue;
    slot.read_verdict();
    slot.record(windows_);
    outcomes_.push_back(slot.outcome);
  }
  scale_on_device_.reset();
  ++windows_;
  if (!std::ranges::all_of(outcomes_, &StepOutcome::applied)) ++skipped_windows_;

  const double old_scale = scaler_.scale();
  if (ended_with_gradients_)
    scaler_.update(std::ranges::count(outcomes_, Kind::non_finite, &StepOutcome::kind) > 0);
  if (mode_ == Mode::manual && scaler_.scale() != old_scale) {
    // Gradients that are still waiting for their step move to the new scale with it.
    widen_gradients();
    scale_all(gradient_values(parameters_), scaler_.scale() / old_scale);
    seal();
  }
  return std::exchange(outcomes_, {});
}

std::string Stepper::non_finite_weight() const {
  std::vector<at::Tensor> weights = tensors_of(parameters_);
  for (at::Tensor& weight : weights) {
    if (weight.is_sparse()) weight = weight._values();
  }
  const std::vector<double> norms = scale_and_measure(weights, 1);
  for (size_t index = 0; index < norms.size(); ++index) {
    if (std::isfinite(norms[index])) continue;
    return fmt::format(
        "The weight '{}' is not finite{}. Lower the learning rate, or clip.",
        parameters_[index].name,
        parameters_[index].tensor.scalar_type() == at::kHalf ? "; float16 ends at 65504" : "");
  }
  return "";
}

void Stepper::check_progress() const {
  const auto stuck = std::ranges::find_if(slots_, [this](const OptimizerSlot& slot) {
    return slot.consecutive_skips >= settings_.max_consecutive_skips;
  });
  if (stuck == slots_.end()) return;
  const StepOutcome& outcome = stuck->outcome;
  std::string advice =
      "Look for NaN or infinity in the data and the loss, or lower the learning rate.";
  if (outcome.kind == Kind::vetoed) {
    advice = "If that is intended, raise amp.max_consecutive_skips.";
  } else if (const std::string weight = non_finite_weight(); !weight.empty()) {
    advice = weight;
  } else if (scaler_.is_active() && outcome.loss_scale > 1) {
    advice = fmt::format("The loss scale was still {:g}, which may be too high: lower amp.{}.",
                         outcome.loss_scale,
                         scaler_.settings().dynamic ? "init_scale or amp.min_scale" : "loss_scale");
  } else if (scaler_.is_active()) {
    advice = fmt::format(
        "The loss scale is down to {:g}, so scaling is not the cause. {} If activations outgrow "
        "float16, use bf16-mixed.",
        outcome.loss_scale, advice);
  }
  throw Error(fmt::format("{} steps in a row were skipped: {}. {}", stuck->consecutive_skips,
                          outcome.reason, advice));
}

}  // namespace fulmen::detail
