#include <ATen/autocast_mode.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/profiler.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/plugins/step/step.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/recompute.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

using Phase = Update::Phase;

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

void check_lbfgs(const Update& update, const MasterWeights& masters, bool can_replay) {
  if (!is_lbfgs(*update.optimizer)) return;
  if (!can_replay) {
    throw InputError(
        "LBFGS evaluates the loss again inside its step. That works only under a Trainer, with "
        "automatic optimization and no second optimizer.");
  }
  const auto is_16_bit = [](const NamedParameter& parameter) {
    return c10::isReducedFloatingType(parameter.tensor.scalar_type());
  };
  if (!masters.settings().master_weights && std::ranges::any_of(update.parameters, is_16_bit)) {
    throw OptionError("trainer.precision",
                      "rounds each trial step of LBFGS to 16 bits, which corrupts its history. Use "
                      "a mixed precision, or set amp.master_weights.");
  }
}

}  // namespace

// The order of the step. The gradients come in multiplied by the loss scale.
void Step::run(Updates updates, const Hook& hook, Goal goal, const std::function<void()>& replay) {
  // A user's own loop comes here once for each clip, and once more to step.
  if (updates.front()->phase == Phase::scaled) {
    const bool is_manual = mode_ == Mode::manual;
    guard.watch_all_but(updates, scaling());
    strategy.reduce_gradients(is_manual ? updates.front()->parameters : model.parameters(),
                              is_manual ? nullptr : &accumulator_, scaling().is_active());
    // All before any hook, so that whichever gradient a hook reads is true.
    unscale(updates, /*for_hook=*/hook != nullptr);
  }
  for (const auto& update : updates) {
    // on_before_optimizer_step, unless the gradients are not finite.
    if (hook && update->outcome.applied()) call_hook(*update, hook);
    // The next optimizer's hook may read this one's gradients.
    update->clip(/*at_once=*/hook && updates_.size() > 1);
  }
  if (goal == Goal::true_gradients) return;

  // Closed first, so that an optimizer that throws halfway is not stepped again.
  if (mode_ != Mode::manual) window_is_open_ = false;
  for (const auto& update : updates) step_optimizer(*update, hook, replay);
  strategy.after_step(updates);
  guard.run(plugin, "after_step", [this] { plugin.after_step(); });
}

void Step::unscale(Updates updates, bool for_hook) {
  const double scale = scaling().scale();
  const bool is_manual = mode_ == Mode::manual;
  const bool is_empty = !is_manual && !accumulator_.has_gradients();
  const double factor = is_manual ? 1 / scale : is_empty ? 1 : accumulator_.unscale_factor(scale);
  const bool on_device = runs_ahead && !is_manual && !is_empty && scaling().can_run_ahead() &&
                         std::ranges::all_of(updates, &Update::can_decide_on_device);
  for (const auto& update : updates) {
    update->unscale(factor, scale, {for_hook, on_device});
    if (is_empty) update->veto("every batch in the window was passed over");
  }
  if (is_manual) drop_gradients(model.untrained());
  for (const auto& [name, tensor] : model.untrained()) model.masters().widen_gradient(tensor);
  scale_all(gradient_values(model.untrained()), factor);
}

void Step::call_hook(Update& update, const Hook& hook) {
  const Assignment in_hook(in_hook_, true);
  update.show_gradients(hook);
  strategy.after_hook(update);
}

void Step::step_optimizer(Update& update, const Hook& hook, const std::function<void()>& replay) {
  const auto evaluate = [&] {
    if (!replay || updates_.size() > 1) {
      throw Error(
          "the optimizer evaluates the loss again inside its step. That works only under a "
          "Trainer, with automatic optimization and no second optimizer.");
    }
    const c10::AutoGradMode with_grad(true);
    open_window();
    replay();
    run(updates_, hook, Goal::true_gradients);
    window_is_open_ = false;
  };
  const auto arm_again = c10::make_scope_exit([this] { arm_guards(); });
  // In the other modes, the gradients are dropped before anyone could read them.
  errors.run(*update.optimizer, "step", [&] {
    update.step({[this] { return accumulator_.mean_loss(); }, std::cref(evaluate)},
                /*keeps_gradients=*/mode_ == Mode::automatic);
  });
  if (update.verdict) return;
  update.record(windows_);
  outcomes_.push_back(update.outcome);
}

void Step::open_window() {
  if (window_is_open_) return;
  refresh_parameters();
  drop_gradients(model.parameters());
  for (const auto& update : updates_) update->phase = Phase::scaled;
  accumulator_ = {};
  window_is_open_ = true;
  arm_guards();
}

void Step::backward(const at::Tensor& loss, double weight, const Part& part) {
  refuse_inside_hook("backward()");
  if (updates_.front()->phase == Phase::unscaled) {
    out_of_order("backward()", "step(): the gradients are unscaled, so no more can be added");
  }
  if (!std::isfinite(weight) || weight < 0) {
    throw Error(
        fmt::format("a loss has the weight {}. Give it one that is finite and 0 or more.", weight));
  }
  const bool passed_over = !loss.defined() || weight == 0;
  if (!passed_over) check_loss(loss);
  open_window();
  const bool feeds_others =
      part.is_shared &&
      strategy.agree_on_estimate(accumulator_, passed_over ? 0 : weight, part.share);
  if (passed_over && !(feeds_others && loss.defined() && loss.requires_grad())) {
    if (feeds_others) watch_gradients(/*for_hook=*/false);
    return;
  }
  if (!passed_over && std::ranges::any_of(updates_, &Update::may_use_closure))
    accumulator_.add_loss(loss.item<double>(), weight);
  guard.stop_watching();
  model.gradients_to_float32();
  const double factor = accumulator_.add(weight, part.share, model.parameters());
  const auto pass = [&] { run_backward(loss, factor, {}, part.graph); };
  // Ahead of the strategy, whose own hooks are to see the scaled gradients.
  const BackwardGuard users_code = guard_backward(loss);
  // Gradients that left early would overtake a shared pass's messages on some ranks only.
  if (part.may_be_sent && !part.is_shared) {
    strategy.overlap(accumulator_, scaling().is_active(), std::cref(pass));
  } else {
    pass();
  }
  watch_gradients(/*for_hook=*/false);
}

void Step::manual_backward(const at::Tensor& loss, std::optional<size_t> only_for, double share,
                           const BackwardOptions& options) {
  refuse_inside_hook("manual_backward()");
  check_loss(loss);
  std::vector<at::Tensor> targets;
  if (only_for) {
    targets = tensors_of(update(*only_for).parameters);
    std::erase_if(targets, [](const at::Tensor& tensor) { return !tensor.requires_grad(); });
  }
  for (const auto& update : updates_) {
    if (update->index == only_for.value_or(update->index)) update->phase = Phase::scaled;
  }
  window_is_open_ = true;
  accumulator_ = {};
  if (std::ranges::any_of(updates_, &Update::may_use_closure))
    accumulator_.add_loss(loss.item<double>(), 1);
  // No targets would mean all of them, so an optimizer that is frozen whole gets no pass.
  if (only_for && targets.empty()) return;
  guard.stop_watching();
  model.gradients_to_float32();
  const BackwardGuard users_code = guard_backward(loss);
  run_backward(loss, accumulator_.add(1, 1, model.parameters()) * share, targets, options);
  watch_gradients(/*for_hook=*/false);
}

BackwardGuard Step::guard_backward(const at::Tensor& loss) {
  if (std::exchange(follows_overflow_, false)) drop_overflows_of_other_leaves(loss);
  return {loss, scaling(), model.parameters(), checks_, {backward_passes_++, strategy.has_hooks()}};
}

void Step::run_backward(const at::Tensor& loss, double factor,
                        const std::vector<at::Tensor>& only_for, const BackwardOptions& options) {
  const Span span("backward");
  const AutocastGuard no_autocast(loss.device().type(), std::nullopt);
  const Assignment kernels(uses_fast_kernels(), fast_kernels);
  const c10::AutoGradMode with_grad(true);
  errors.run_stage("The backward pass", [&] {
    const OwnBackward not_plain;
    scaling()
        .scaled(loss, factor)
        .backward({}, options.retain_graph, options.create_graph,
                  only_for.empty() ? std::nullopt : std::optional<at::TensorList>(only_for));
  });
  model.unshare_gradients();
  if (mode_ == Mode::own_loop) return;
  guard.refuse_stray_step(kBackwardHook);
  model.warn_of_untrained_gradients();
}

void Step::watch_gradients(bool for_hook) {
  // A hook that divides a float16 gradient by the scale would round small values to 0.
  if (for_hook) model.gradients_to_float32();
  guard.watch_gradients(
      scaling(), model.untrained(),
      for_hook ? ScaledGradientGuard::Depth::full : ScaledGradientGuard::Depth::sampled);
}

void Step::with_gradients(std::string_view call, const Hook& hook) {
  require_gradients(call);
  run(updates_, hook, Goal::true_gradients);
}

void Step::step(const Hook& hook, const std::function<void()>& replay) {
  require_gradients("step()");
  run(updates_, hook, Goal::new_weights, replay);
  end_window();
}

void Step::zero_grad(size_t optimizer) {
  refuse_inside_hook("zero_grad()");
  update(optimizer).drop_gradients();
  watch_gradients(/*for_hook=*/false);
}

StepOutcome Step::manual_step(size_t optimizer, const Hook& hook) {
  refuse_inside_hook("step()");
  const Update& stepping = update(optimizer);
  if (stepping.phase != Phase::scaled) {
    out_of_order(fmt::format("step({})", optimizer),
                 "manual_backward(): this optimizer has no new gradients");
  }
  run(updates().subspan(optimizer, 1), hook, Goal::new_weights);
  stepping.outcome.applied() ? zero_grad(optimizer) : watch_gradients(/*for_hook=*/false);
  return stepping.outcome;
}

bool Step::end_window() {
  if (outcomes_.empty() && !is_queued()) return false;
  checks_.end_window();
  model.repair_buffers(/*on_device=*/is_queued());
  strategy.sync_buffers();
  window_is_open_ = false;
  ended_with_gradients_ = accumulator_.has_gradients();
  if (!is_queued()) return true;
  at::Tensor overflowed = updates_.front()->overflowed;
  for (const auto& update : updates().subspan(1)) overflowed = overflowed + update->overflowed;
  scaling().run_ahead(overflowed);
  return true;
}

std::vector<StepOutcome> Step::take_outcomes() {
  checks_.read();
  for (const auto& update : updates_) {
    if (!update->verdict) continue;
    update->read_verdict();
    update->record(windows_);
    outcomes_.push_back(update->outcome);
  }
  ++windows_;
  if (!std::ranges::all_of(outcomes_, &StepOutcome::applied)) ++skipped_windows_;

  bool overflowed = false;
  double norm = 0;
  for (const StepOutcome& outcome : outcomes_) {
    overflowed = overflowed || outcome.kind == StepOutcome::Kind::non_finite;
    norm = std::hypot(norm, outcome.grad_norm);
  }
  follows_overflow_ = overflowed;
  const double old_scale = scaling().scale();
  if (ended_with_gradients_) scaling().update(overflowed, norm);
  for (const StepOutcome& outcome : outcomes_)
    update(outcome.optimizer_index).record_failure(outcome, scaling().scale() < old_scale);
  if (mode_ == Mode::manual && scaling().scale() != old_scale) {
    // Gradients that are still waiting for their step move to the new scale with it.
    model.gradients_to_float32();
    scale_all(gradient_values(model.parameters()), scaling().scale() / old_scale);
    watch_gradients(/*for_hook=*/false);
  }
  return std::exchange(outcomes_, {});
}

void Step::refuse_inside_hook(std::string_view call) const {
  if (in_hook_) out_of_order(call, "the hook to return: the step follows by itself");
}

void Step::require_gradients(std::string_view call) {
  refuse_inside_hook(call);
  if (!window_is_open_) out_of_order(call, "backward(): there are no new gradients");
  if (mode_ == Mode::own_loop && updates_.front()->phase == Phase::scaled) refresh_parameters();
}

// A hand-written loop may add a group to its optimizer at any time.
void Step::refresh_parameters() {
  for (const auto& update : updates_) {
    const auto without_canary = update->step_guard.disarmed();
    if (trains_exactly(*update->optimizer, update->parameters)) continue;
    update->parameters = trained_parameters(model.module(), *update->optimizer, update->index);
    // A tensor that was no parameter in the window's backward passes has got its true gradient.
    for (const auto& [name, tensor] : update->parameters) {
      if (tensor.grad().defined() && !Claim::is_held(tensor))
        tensor.mutable_grad() = tensor.grad().mul(scaling().scale());
    }
    model.list_parameters(updates_, /*may_share=*/mode_ == Mode::manual);
  }
}

// Between the windows of an own loop there are no gradients for a step to use, and the loop may
// save or load its optimizer, which a canary would upset.
void Step::arm_guards() {
  for (const auto& update : updates_) {
    update->step_guard.set_armed(mode_ != Mode::own_loop || window_is_open_ ||
                                 update->builtin != nullptr);
  }
}

Step::Step(PrecisionPlugin& precision, std::shared_ptr<Strategy> chosen, Group& group)
    : plugin(precision), errors(group), strategy(std::move(chosen), group, model, guard, checks_) {
  if (plugin.step_ != nullptr)
    throw Error("this precision plugin already serves another loop. Give each loop its own.");
  plugin.step_ = this;
  plugin.scaling_.reset();
  // Now, rather than once a loader's thread may be using the dispatcher.
  install_fast_kernels();
}

Step::~Step() {
  clear_optimizers();
  if (plugin.scaling_) plugin.scaling_->leave_run();
  plugin.step_ = nullptr;
}

void Step::convert_module(torch::nn::Module& module) {
  guard.run(plugin, "convert_module", [&] { plugin.convert_module(module); });
  // It may have replaced layers.
  model.list_parameters(updates_, /*may_share=*/false);
}

ForwardScope Step::enter_forward(c10::Device device) {
  ForwardScope scope(device);
  scope.enter<Assignment<bool>>(uses_fast_kernels(), fast_kernels);
  const bool had_gradients = c10::GradMode::is_enabled();
  guard.run(plugin, "enter_forward", [&] {
    plugin.enter_forward(scope);
    if (c10::GradMode::is_enabled() == had_gradients) return;
    throw Error(errors.text() + " has turned gradients on or off. Leave that to the trainer.");
  });
  if (const OperandRules* rules = model.masters().operand_rules())
    enter_operand_casts(scope, *rules);
  if (enter_more_) enter_more_(scope);
  scope.enter<Assignment<std::function<ForwardScope()>>>(
      forward_scope_opener(), [this, device] { return enter_forward(device); });
  return scope;
}

void Step::set_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers, Mode mode,
                          Kernels kernels) {
  mode_ = mode;
  try {
    for (torch::optim::Optimizer* optimizer : optimizers) {
      const Update& added = *updates_.emplace_back(
          std::make_unique<Update>(model.module(), model.masters(), strategy.sharding(), *optimizer,
                                   updates_.size(), mode == Mode::own_loop));
      check_lbfgs(added, model.masters(), mode == Mode::automatic && optimizers.size() == 1);
      if (added.builtin != nullptr) added.builtin->use_kernels(kernels);
    }
    model.list_parameters(updates_, /*may_share=*/mode == Mode::manual);
  } catch (...) {
    clear_optimizers();
    throw;
  }
  drop_gradients(model.parameters());
  arm_guards();
}

void Step::clear_optimizers() {
  if (!updates_.empty()) strategy.teardown();
  updates_.clear();
  outcomes_.clear();
  window_is_open_ = false;
}

Update& Step::update(size_t optimizer) const {
  if (optimizer < updates_.size()) return *updates_[optimizer];
  throw Error(
      fmt::format("there is no optimizer {}: this run has {}, numbered from 0. A config's "
                  "'optimizer' section replaces all of the module's own.",
                  optimizer, updates_.size()));
}

State Step::state_dict() const {
  State state = scaling().state_dict();
  state.set_integer("windows", windows_);
  state.set_integer("skipped_windows", skipped_windows_);
  state.set_integer("window_open", window_is_open_ ? 1 : 0);
  for (const auto& update : updates_)
    state.set_part(std::to_string(update->index), update->state_dict());
  if (std::ranges::count(updates_, Phase::scaled, &Update::phase) > 0)
    state.set_part("window", accumulator_.save(scaling().scale(), model.parameters()));
  state.set_part("buffers_before_window", model.saved_buffers());
  return state;
}

void Step::load_state_dict(const State& state) {
  windows_ = state.integer("windows");
  skipped_windows_ = state.integer("skipped_windows");
  window_is_open_ = state.integer("window_open") != 0;
  arm_guards();
  scaling().load_state_dict(state);
  for (const auto& update : updates_) {
    // An optimizer may have been added since.
    if (const State own = state.part(std::to_string(update->index)); !own.empty())
      update->load_state_dict(own);
    if (window_is_open_ && mode_ != Mode::manual) update->phase = Phase::scaled;
  }
  if (const State window = state.part("window"); !window.empty()) {
    drop_gradients(model.untrained());
    {
      const Float32View view(model.masters(), tensors_of(model.parameters()));
      accumulator_.load(window, scaling().scale(), model.parameters());
    }
    watch_gradients(/*for_hook=*/false);
  }
  model.load_saved_buffers(state.part("buffers_before_window"));
}

}  // namespace fulmen::detail
