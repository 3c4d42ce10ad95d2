#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/plugins/step/managed_model.h>
#include <fulmen/plugins/step/trained_parameters.h>
#include <fulmen/precision/gradient_use.h>
#include <fulmen/precision/kernels.h>
#include <torch/nn/module.h>

#include <cmath>
#include <unordered_set>

namespace fulmen::detail {
namespace {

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

void drop_gradients(const std::vector<NamedParameter>& parameters) {
  for (const NamedParameter& parameter : parameters) parameter.tensor.mutable_grad().reset();
}

void ManagedModel::attach(torch::nn::Module& model) {
  model_ = &model;
  list_parameters();
}

void ManagedModel::set_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers,
                                  const Sharding& sharding, const OptimizerRules& rules) {
  auto undo = c10::make_scope_exit([this] { clear_optimizers(); });
  for (torch::optim::Optimizer* optimizer : optimizers) {
    const Update& added = *updates_.emplace_back(
        std::make_unique<Update>(*model_, masters_, sharding, *optimizer, updates_.size()));
    check_lbfgs(added, masters_, rules.can_replay && optimizers.size() == 1);
    if (added.builtin == nullptr) continue;
    added.builtin->use_kernels(rules.kernels);
    added.builtin->use_stochastic_rounding(masters_.settings().stochastic_rounding);
  }
  may_share_ = rules.may_share;
  list_parameters();
  drop_gradients(parameters_);
  for (const auto& update : updates_) update->step_guard.set_armed(true);
  undo.release();
}

Update& ManagedModel::update(size_t optimizer) const {
  if (optimizer < updates_.size()) return *updates_[optimizer];
  throw Error(
      fmt::format("there is no optimizer {}: this run has {}, numbered from 0. A config's "
                  "'optimizer' section replaces all of the module's own.",
                  optimizer, updates_.size()));
}

bool ManagedModel::has_scaled_gradients() const {
  return std::ranges::count(updates_, Update::Phase::scaled, &Update::phase) > 0;
}

void ManagedModel::refresh_parameters(double loss_scale) {
  for (const auto& update : updates_) {
    const auto without_canary = update->step_guard.disarmed();
    if (trains_exactly(*update->optimizer, update->parameters)) continue;
    update->parameters = trained_parameters(*model_, *update->optimizer, update->index);
    // A tensor that was no parameter in the window's backward passes has got its true gradient.
    for (const auto& [name, tensor] : update->parameters) {
      if (tensor.grad().defined() && !Claim::is_held(tensor))
        tensor.mutable_grad() = tensor.grad().mul(loss_scale);
    }
    list_parameters();
  }
}

void ManagedModel::list_parameters() {
  parameters_.clear();
  untrained_.clear();
  std::unordered_set<const void*> seen;
  for (const auto& update : updates_) {
    for (const NamedParameter& parameter : update->parameters) {
      if (update->builtin != nullptr && masters_.settings().stochastic_rounding)
        masters_.leave_rounding_of(parameter.tensor);
      if (seen.insert(parameter.tensor.unsafeGetTensorImpl()).second) {
        parameters_.push_back(parameter);
      } else if (!may_share_) {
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
  if (updates_.empty()) return;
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
  if (on_device) {
    buffers_.repair_without_waiting();
  } else {
    buffers_.repair();
  }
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
