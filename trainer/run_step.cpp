// The part of a Run that lets hooks into the step, and shows them the optimizers.
#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/run.h>

namespace fulmen::detail {

Stepper::Hook Run::set_up_stage_five() {
  const bool by_value = options().gradient_clip_algorithm == "value";
  const bool module_clips =
      has_own_clipping(module_) || (!by_value && options().gradient_clip_norm_type != 2);
  for (size_t optimizer = 0; !module_clips && optimizer < optimizer_count(); ++optimizer) {
    const double threshold = gradient_clip_val(optimizer);
    if (!(threshold >= 0))
      throw Error(fmt::format("optimizer {} has the gradient_clip_val {}. Make it 0 or more.",
                              optimizer, threshold));
    stepper().set_clip(optimizer, {threshold, by_value});
  }
  if (!group().any("the hooks of the step",
                   module_clips || is_heard(&Hooks::on_before_optimizer_step)))
    return {};
  return [this, module_clips](Gradients& gradients) {
    call("on_before_optimizer_step", &Hooks::on_before_optimizer_step, gradients);
    if (!module_clips || gradients.step_is_skipped()) return;
    watch(module_, "configure_gradient_clipping",
          [&] { module_.configure_gradient_clipping(*this, gradients); });
  };
}

void Run::backward(const Loss& loss, const std::function<void()>& pass) {
  constexpr std::string_view kBackwardHook = "a tensor's hook in the backward pass";
  call("on_before_backward", &Hooks::on_before_backward, loss);
  try {
    pass();
  } catch (...) {
    refuse_stray_step(kBackwardHook);
    throw;
  }
  refuse_stray_step(kBackwardHook);
  bool fully_sealed = false;
  for (Hooks* listener : listeners_) {
    if (!overrides(*listener, plain_hooks_, &Hooks::on_after_backward)) continue;
    if (!std::exchange(fully_sealed, true)) stepper().seal_for_hook();
    watch(*listener, "on_after_backward", [&] { listener->on_after_backward(*this); });
  }
  if (fully_sealed) stepper().seal();
}

void Run::refuse_stray_step(std::string_view suspect) {
  const OptimizerSlot* slot = stepper().stray_step();
  if (slot != nullptr && stray_step_.empty()) {
    stray_step_ = fmt::format(
        "{} called step() on optimizer {} ({}), which only fulmen may step. Remove the call. To "
        "choose when to step, derive from ManualModule and call ManualOptimization::step.",
        suspect.empty() ? culprit_.text() : suspect, slot->index, optimizer_name(slot->index));
  }
  if (!stray_step_.empty()) throw Error(stray_step_);
}

void Run::check_order() {
  refuse_stray_step();
  const std::string* parameter = stepper().altered_gradient();
  if (parameter == nullptr) return;
  throw Error(fmt::format(
      "{} altered the gradient of '{}' while it was multiplied by the loss scale ({:g}). Clip or "
      "change gradients in on_before_optimizer_step, where they are true.",
      culprit_.text(), *parameter, loss_scale()));
}

size_t Run::optimizer_count() const {
  return status_.optimization != nullptr ? status_.optimization->size() : 0;
}

std::string Run::optimizer_name(size_t optimizer) const {
  const torch::optim::Optimizer& object = *stepper().slot(optimizer).optimizer;
  return class_name(typeid(object));
}

int64_t Run::applied_steps(size_t optimizer) const {
  return settled_stepper().slot(optimizer).applied_steps;
}

std::vector<GroupSettings> Run::group_settings(size_t optimizer) const {
  const size_t index = settled_stepper().slot(optimizer).index;
  return status_.optimization->group_settings(index);
}

double Run::gradient_clip_val(size_t optimizer) const {
  const std::optional<double> own =
      status_.optimization->gradient_clip_val(stepper().slot(optimizer).index);
  return own.value_or(options().gradient_clip_val.value_or(0));
}

}  // namespace fulmen::detail
