#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/plugins/step/scale_search.h>
#include <fulmen/plugins/step/skip_limit.h>
#include <fulmen/plugins/step/step.h>
#include <fulmen/precision/kernels.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {

// The order of the step. The gradients come in multiplied by the loss scale.
void Step::run(const Scope& scope, const Request& request, Goal goal) {
  const c10::impl::ExcludeDispatchKeyGuard not_a_forward_pass(kInterceptionKey);
  // A user's own loop comes here once for each clip, and once more to step.
  if (scope.updates.front()->phase == Update::Phase::scaled) {
    guard_.watch_all_but(scope.updates, precision_.scaling());
    strategy_.reduce_gradients(scope.parameters, scope.mean, window_.is_scaled());
    // All before any hook, so that whichever gradient a hook reads is true.
    unscale(scope, request);
  }
  for (const auto& update : scope.updates) {
    // on_before_optimizer_step, unless the gradients are not finite.
    if (request.hook && update->outcome.applied()) call_hook(*update, request);
    // The next optimizer's hook may read this one's gradients.
    update->clip(/*at_once=*/request.hook && model_.updates().size() > 1);
  }
  if (goal == Goal::true_gradients) return;

  for (const auto& update : scope.updates) step_optimizer(*update, request);
  strategy_.after_step(scope.updates);
  guard_.watch_weights();
  precision_.after_step();
}

void Step::end(std::function<void(const Outcomes&)> report) {
  const bool is_on_device = is_queued();
  guard_.device_checks().end_window();
  precision_.diagnosis().end_window();
  model_.repair_buffers(is_on_device);
  strategy_.sync_buffers();
  window_.close();
  if (is_on_device) {
    at::Tensor overflowed = model_.update(0).overflowed;
    for (const auto& update : model_.updates().subspan(1))
      overflowed = overflowed + update->overflowed;
    precision_.scaling().run_ahead(overflowed);
  }

  backlog_.add([this, is_on_device, report = std::move(report),
                had_gradients = window_.accumulator().has_gradients(),
                leaves_gradients = model_.has_scaled_gradients()] {
    const Outcomes outcomes = take_outcomes();
    const double old_scale = precision_.scaling().scale();
    update_scale(outcomes, had_gradients, /*is_late=*/is_on_device);
    if (const double scale = precision_.scaling().scale(); leaves_gradients && scale != old_scale)
      window_.rescale(scale / old_scale);
    report(outcomes);
    check_skip_limit(model_, precision_);
  });
  if (!is_on_device) backlog_.flush();
}

void Step::fit_loss_scale(const at::Tensor& loss) {
  const bool is_first = !std::exchange(has_begun_, true);
  const bool has_overflowed = precision_.watch().take_overflow() ||
                              (is_first && !precision_.settings().cast.keep_fp32.empty());
  if (loss.defined() && window_.retries(loss.device())) return;
  Group& group = strategy_.group();
  // To agree on a search in every batch would cost the ranks an exchange.
  if (!precision_.settings().scaler.dynamic || (group.is_job() && !is_first) ||
      !group.any("the first batch", has_overflowed))
    return;
  backlog_.flush();
  // Room for batches with larger gradients than this one.
  constexpr double kMargin = 8;
  search_loss_scale(loss, kMargin, window_, precision_.scaling(), group);
}

void Step::step_all(const Request& request) {
  run(whole_window("step()"), request, Goal::new_weights);
}

void Step::unscale_and_clip(std::string_view call, const Request& request) {
  run(whole_window(call), request, Goal::true_gradients);
  guard_.watch_weights();
}

StepOutcome Step::step_one(size_t optimizer, const Request& request) {
  guard_.refuse_inside_step("step()");
  const Update& update = model_.update(optimizer);
  if (update.phase != Update::Phase::scaled) {
    out_of_order(fmt::format("step({})", optimizer),
                 "manual_backward(): this optimizer has no new gradients");
  }
  // No window opens to drop these, and they would add up for good.
  drop_gradients(model_.untrained());
  run({model_.updates().subspan(optimizer, 1), update.parameters, /*mean=*/nullptr}, request,
      Goal::new_weights);
  return update.outcome;
}

Step::Scope Step::whole_window(std::string_view call) {
  guard_.refuse_inside_step(call);
  if (!window_.has_new_gradients()) out_of_order(call, "backward(): there are no new gradients");
  return {model_.updates(), model_.parameters(), &window_.accumulator()};
}

void Step::unscale(const Scope& scope, const Request& request) {
  const Scaling& scaling = precision_.scaling();
  const std::optional<double> factor =
      scope.mean != nullptr ? scope.mean->unscale_factor(scaling.scale()) : 1 / scaling.scale();
  const bool on_device = request.runs_ahead && factor && scaling.can_run_ahead() &&
                         std::ranges::all_of(scope.updates, &Update::can_decide_on_device);
  for (const auto& update : scope.updates) {
    update->unscale(factor.value_or(1), scaling.scale(), {request.hook != nullptr, on_device});
    if (!factor) update->veto("every batch in the window was passed over");
  }
  for (const auto& [name, tensor] : model_.untrained()) model_.masters().widen_gradient(tensor);
  scale_all(gradient_values(model_.untrained()), factor.value_or(1));
}

void Step::call_hook(Update& update, const Request& request) {
  // An optimizer with a closure comes here again within one step.
  if (!is_queued()) backlog_.flush();
  const auto inside = guard_.enter_step_hook();
  update.show_gradients([&](Gradients& gradients) {
    guard_.watch_weights();
    request.hook(gradients);
  });
  strategy_.after_hook(update);
}

void Step::step_optimizer(Update& update, const Request& request) {
  const auto evaluate = [&] {
    if (!request.replay || model_.updates().size() > 1) {
      throw Error(
          "the optimizer evaluates the loss again inside its step. That works only under a "
          "Trainer, with automatic optimization and no second optimizer.");
    }
    const c10::AutoGradMode with_grad(true);
    window_.open();
    request.replay();
    unscale_and_clip("step()", request);
  };
  guard_.run(*update.optimizer, "step", [&] {
    update.step({[this] { return window_.accumulator().mean_loss(); }, std::cref(evaluate)},
                request.keeps_gradients);
  });
  if (!update.device_stats) record(update, /*is_late=*/false);
}

void Step::record(Update& update, bool is_late) {
  const bool has_failed = update.outcome.kind == StepOutcome::Kind::non_finite;
  Diagnosis& diagnosis = precision_.diagnosis();
  // A GPU's ranks need not read their outcomes at the same time.
  update.record(windows_, !has_failed ? Cause()
                          : is_late   ? diagnosis.cause(is_late)
                                      : diagnosis.cause_on_any_rank(strategy_.group()));
  outcomes_.push_back(update.outcome);
}

// It waits for a GPU, if the step was queued there.
Step::Outcomes Step::take_outcomes() {
  guard_.device_checks().read();
  for (const auto& update : model_.updates()) {
    if (!update->device_stats) continue;
    update->read_device_stats();
    record(*update, /*is_late=*/true);
  }
  ++windows_;
  if (!std::ranges::all_of(outcomes_, &StepOutcome::applied)) ++skipped_windows_;
  return std::exchange(outcomes_, {});
}

// Once for all the steps of a window.
void Step::update_scale(const Outcomes& outcomes, bool had_gradients, bool is_late) {
  bool overflowed = false;
  double norm = 0;
  for (const StepOutcome& outcome : outcomes) {
    overflowed = overflowed || outcome.kind == StepOutcome::Kind::non_finite;
    norm = std::hypot(norm, outcome.grad_norm);
  }
  window_.note_overflow(overflowed);
  Scaling& scaling = precision_.scaling();
  const double old_scale = scaling.scale();
  // No scale helps a loss that is not finite. GradScaler backs off all the same, and at first so do
  // we, but one bad sample in each epoch must not wear the scale down. A GPU has chosen it already.
  constexpr int64_t kStepsAsGradScaler = 50;
  const bool is_spared = !is_late && std::ranges::any_of(outcomes, [this](const auto& outcome) {
    const Update& update = model_.update(outcome.optimizer_index);
    return !outcome.applied() && !update.last_loss_was_finite &&
           update.applied_steps >= kStepsAsGradScaler;
  });
  if (had_gradients && !is_spared) scaling.update(overflowed, norm);
  const ScalerSettings& rule = precision_.settings().scaler;
  precision_.diagnosis().conclude(
      overflowed, scaling.scale() < old_scale || (rule.dynamic && old_scale > rule.min_scale));
  for (const StepOutcome& outcome : outcomes)
    model_.update(outcome.optimizer_index).record_failure(outcome, scaling.scale() < old_scale);
}

State Step::state_dict() const {
  State state = precision_.scaling().state_dict();
  state.set_integer("windows", windows_);
  state.set_integer("skipped_windows", skipped_windows_);
  for (const auto& update : model_.updates())
    state.set_part(std::to_string(update->index), update->state_dict());
  state.merge(window_.state_dict());
  state.set_part("watch", precision_.diagnosis().state_dict());
  return state;
}

void Step::load_state_dict(const State& state) {
  has_begun_ = true;
  precision_.diagnosis().load_state_dict(state.part("watch"));
  windows_ = state.integer("windows");
  skipped_windows_ = state.integer("skipped_windows");
  precision_.scaling().load_state_dict(state);
  for (const auto& update : model_.updates()) {
    // An optimizer may have been added since.
    if (const State own = state.part(std::to_string(update->index)); !own.empty())
      update->load_state_dict(own);
  }
  window_.load_state_dict(state);
}

}  // namespace fulmen::detail
