#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/plugins/step/managed_model.h>
#include <fulmen/precision/gradient_use.h>
#include <fulmen/precision/kernels.h>
#include <torch/nn/module.h>

#include <cmath>
#include <unordered_set>

namespace fulmen::detail {

void drop_gradients(const std::vector<NamedParameter>& parameters) {
  for (const NamedParameter& parameter : parameters) parameter.tensor.mutable_grad().reset();
}

void ManagedModel::attach(const torch::nn::Module& model) {
  model_ = &model;
  list_parameters({}, /*may_share=*/false);
}

void ManagedModel::list_parameters(Updates updates, bool may_share) {
  parameters_.clear();
  untrained_.clear();
  std::unordered_set<const void*> seen;
  for (const auto& update : updates) {
    for (const NamedParameter& parameter : update->parameters) {
      if (seen.insert(parameter.tensor.unsafeGetTensorImpl()).second) {
        parameters_.push_back(parameter);
      } else if (!may_share) {
        throw Error(
            fmt::format("the parameter '{}' is in two optimizers, so one gradient would step it "
                        "twice. Keep it in one, or optimize manually.",
                        parameter.name));
      }
    }
  }
  for (const NamedParameter& parameter : parameters_of(*model_)) {
    if (seen.insert(parameter.tensor.unsafeGetTensorImpl()).second) untrained_.push_back(parameter);
  }
  parameters_.insert(parameters_.end(), untrained_.begin(), untrained_.end());
  claim_.add(parameters_);
  if (updates.empty()) return;
  for (const NamedParameter& parameter : parameters_) track_gradient_use(parameter.tensor);
}

void ManagedModel::warn_of_untrained_gradients() {
  for (const auto& [name, tensor] : untrained_) {
    if (!tensor.grad().defined() || std::exchange(has_warned_, true)) continue;
    warn(
        fmt::format("'{}' gets gradients, but no optimizer trains it. Freeze it, or give it to an "
                    "optimizer from the start: frozen parameters may be listed too.",
                    name));
  }
}

std::vector<NamedParameter> ManagedModel::non_finite_weights(bool with_frozen) const {
  std::vector<NamedParameter> found = parameters_;
  std::erase_if(found, [&](const NamedParameter& parameter) {
    const at::Tensor& weight = parameter.tensor;
    if (!weight.requires_grad() && (!with_frozen || !weight.is_floating_point())) return true;
    return std::isfinite(scale_and_measure({weight.is_sparse() ? weight._values() : weight}, 1)[0]);
  });
  return found;
}

void ManagedModel::allow_present_infinities() {
  for (const auto& [name, tensor] : non_finite_weights(/*with_frozen=*/false))
    with_infinities_.insert(name);
}

std::string ManagedModel::non_finite_weight() const {
  for (const auto& [name, tensor] : non_finite_weights(/*with_frozen=*/true)) {
    const bool may_be_infinite = !tensor.requires_grad() || with_infinities_.contains(name);
    if (may_be_infinite && !tensor.isnan().any().item<bool>()) continue;
    return fmt::format("The weight '{}' is not finite{}. Lower the learning rate, or clip.", name,
                       tensor.scalar_type() == at::kHalf ? "; float16 ends at 65504" : "");
  }
  return "";
}

void ManagedModel::gradients_to_float32() const {
  for (const NamedParameter& parameter : parameters_) masters_.widen_gradient(parameter.tensor);
}

void ManagedModel::unshare_gradients() const {
  for (const NamedParameter& parameter : parameters_) {
    at::Tensor& gradient = parameter.tensor.mutable_grad();
    if (gradient.defined() && gradient.has_storage() && gradient.storage().use_count() > 1)
      gradient = gradient.clone();
  }
}

void ManagedModel::save_buffers() {
  if (!std::exchange(has_saved_buffers_, true)) buffers_.take(buffers_of(*model_));
}

void ManagedModel::repair_buffers(bool on_device) {
  on_device ? buffers_.repair_without_waiting() : buffers_.repair();
  has_saved_buffers_ = false;
}

State ManagedModel::saved_buffers() const {
  State copies;
  if (!has_saved_buffers_) return copies;
  for (const auto& buffer : model_->named_buffers()) {
    if (const at::Tensor copy = buffers_.copy_of(buffer.value()); copy.defined())
      copies.set_tensor(buffer.key(), copy);
  }
  return copies;
}

void ManagedModel::load_saved_buffers(const State& copies) {
  if (copies.empty()) return;
  save_buffers();
  for (const auto& buffer : model_->named_buffers()) {
    const at::Tensor copy = buffers_.copy_of(buffer.value());
    if (copy.defined() && copies.contains(buffer.key())) copy.copy_(copies.tensor(buffer.key()));
  }
}

}  // namespace fulmen::detail
