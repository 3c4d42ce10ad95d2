#include <fmt/format.h>
#include <fulmen/plugins/step/order_guard.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <unordered_set>

namespace fulmen::detail {

void out_of_order(std::string_view call, std::string_view expected) {
  throw Error(fmt::format("{} was called out of order. Expected {}.", call, expected));
}

void OrderGuard::refuse_inside_step(std::string_view call) const {
  if (in_step_hook_) out_of_order(call, "the hook to return: the step follows by itself");
}

void OrderGuard::watch_weights() const {
  for (const auto& update : model_.updates())
    update->step_guard.watch_weights(update->gradient_guard || others_guard_ ? nullptr
                                                                             : &update->parameters);
}

const Update* OrderGuard::stray_update() const {
  for (const auto& update : model_.updates()) {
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
    if (const std::string& weight = update->step_guard.moved_weight(); !weight.empty()) {
      stray_step_ += fmt::format(
          " (That code has read the gradient of '{}' and changed that weight, as a wrapped "
          "optimizer's step "
          "does. If you mean that, take the parameter from the optimizer's param_groups().)",
          weight);
    }
  }
  if (!stray_step_.empty()) throw Error(stray_step_);
}

void OrderGuard::watch_gradients(const Scaling& scaling, ScaledGradientGuard::Depth depth) {
  if (scaling.is_active()) watch_scaled_gradients(scaling.scale(), depth);
  watch_weights();
}

void OrderGuard::watch_scaled_gradients(double scale, ScaledGradientGuard::Depth depth) {
  scale_ = scale;
  bool are_scaled = false;
  for (const auto& update : model_.updates()) {
    if (update->phase != Update::Phase::scaled) continue;
    update->gradient_guard.emplace(update->parameters, depth);
    are_scaled = true;
  }
  std::vector<NamedParameter> others;
  for (const NamedParameter& parameter : model_.untrained()) {
    if (!are_scaled || !parameter.tensor.grad().defined()) continue;
    // One that the user trains by a backward pass of their own is not scaled.
    const GradientUse* use = gradient_use(parameter.tensor);
    if (use == nullptr || use->plain_number == 0) others.push_back(parameter);
  }
  watch_others(std::move(others), depth);
}

void OrderGuard::stop_watching() {
  for (const auto& update : model_.updates()) {
    update->gradient_guard.reset();
    update->step_guard.watch_weights(nullptr);
  }
  others_guard_.reset();
}

void OrderGuard::watch_all_but(Updates stepping, const Scaling& scaling) {
  stop_watching();
  std::vector<NamedParameter> others;
  if (scaling.is_active() && stepping.size() < model_.updates().size()) {
    // Optimizers may share a parameter.
    std::unordered_set<const void*> seen;
    for (const auto& update : stepping) {
      for (const auto& [name, tensor] : update->parameters)
        seen.insert(tensor.unsafeGetTensorImpl());
    }
    for (const auto& update : model_.updates()) {
      if (update->phase != Update::Phase::scaled) continue;
      for (const NamedParameter& parameter : update->parameters) {
        if (seen.insert(parameter.tensor.unsafeGetTensorImpl()).second) others.push_back(parameter);
      }
    }
  }
  watch_others(std::move(others), ScaledGradientGuard::Depth::sampled);
}

void OrderGuard::watch_others(std::vector<NamedParameter> parameters,
                              ScaledGradientGuard::Depth depth) {
  others_guard_.reset();
  others_ = std::move(parameters);
  if (!others_.empty()) others_guard_.emplace(others_, depth);
}

std::optional<ScaledGradientGuard::Misuse> OrderGuard::misused_gradient() const {
  for (const auto& update : model_.updates()) {
    if (!update->gradient_guard) continue;
    if (auto misuse = update->gradient_guard->first_misuse()) return misuse;
  }
  return others_guard_ ? others_guard_->first_misuse() : std::nullopt;
}

void OrderGuard::refuse_altered_gradient() const {
  const std::optional<ScaledGradientGuard::Misuse> misuse = misused_gradient();
  if (!misuse) return;
  throw Error(fmt::format(
      "{} {} while it was multiplied by the loss scale ({:g}). {} in on_before_optimizer_step, "
      "where they are true.",
      errors_.text(), misuse->text(), scale_,
      misuse->is_update() ? "Use gradients" : "Clip or change gradients"));
}

void OrderGuard::refuse_plain_backward(std::string_view suspect, std::string_view advice) {
  if (plain_gradients_ == plain_gradients()) return;
  for (const auto& update : model_.updates()) {
    for (const auto& [name, tensor] : update->parameters) {
      const GradientUse* use = gradient_use(tensor);
      if (use == nullptr || use->plain_number <= plain_gradients_) continue;
      // A pass that was made for an input's gradient, and cleared away, loses nothing.
      if (!tensor.grad().defined() || !tensor.grad().to_dense().any().item<bool>()) continue;
      throw Error(fmt::format(
          "{} gave '{}' a gradient by a plain backward(), which goes around fulmen's loss scale "
          "and weighting. {} For a gradient that is not to be trained on, use "
          "torch::autograd::grad.",
          suspect.empty() ? errors_.text() : suspect, name, advice));
    }
  }
  allow_plain_backward();
}

}  // namespace fulmen::detail
