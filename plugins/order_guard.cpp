#include <fmt/format.h>
#include <fulmen/plugins/order_guard.h>
#include <torch/optim/optimizer.h>

namespace fulmen::detail {

const Update* OrderGuard::stray_update() const {
  for (const auto& update : updates_) {
    if (update->step_guard.saw_step()) return update.get();
  }
  return nullptr;
}

void OrderGuard::refuse_stray_step(std::string_view suspect) {
  if (const Update* update = stray_update(); update != nullptr && stray_step_.empty()) {
    const torch::optim::Optimizer& optimizer = *update->optimizer;
    stray_step_ = fmt::format(
        "{} called step() on optimizer {} ({}), which only fulmen may step. Remove the call. To "
        "choose when to step, derive from ManualModule and call ManualOptimization::step.",
        suspect.empty() ? errors_.text() : suspect, update->index, class_name(typeid(optimizer)));
  }
  if (!stray_step_.empty()) throw Error(stray_step_);
}

void OrderGuard::watch_gradients(const Scaling& scaling, ScaledGradientGuard::Depth depth) {
  scale_ = scaling.scale();
  for (const auto& update : updates_) {
    if (update->phase == Update::Phase::scaled && scaling.is_active())
      update->gradient_guard.emplace(update->parameters, depth);
  }
}

const std::string* OrderGuard::altered_gradient() const {
  for (const auto& update : updates_) {
    if (!update->gradient_guard) continue;
    if (const std::string* name = update->gradient_guard->first_altered()) return name;
  }
  return nullptr;
}

void OrderGuard::refuse_altered_gradient() const {
  const std::string* parameter = altered_gradient();
  if (parameter == nullptr) return;
  throw Error(fmt::format(
      "{} altered the gradient of '{}' while it was multiplied by the loss scale ({:g}). Clip or "
      "change gradients in on_before_optimizer_step, where they are true.",
      errors_.text(), *parameter, scale_));
}

}  // namespace fulmen::detail
