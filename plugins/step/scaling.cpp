#include <ATen/ops/full.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/step/scaling.h>

#include <cmath>

namespace fulmen::detail {
namespace {

constexpr const char* kUnsavedScale = "unsaved_scale.";

[[noreturn]] void refuse_scaler(const LossScaler& scaler, const std::string& problem) {
  throw Error(fmt::format("{}::{}", class_name(typeid(scaler)), problem));
}

}  // namespace

Scaling::Scaling(std::unique_ptr<LossScaler> scaler, ErrorContext* errors)
    : scaler_(std::move(scaler)), errors_(errors) {
  read_scale();
}

std::optional<double> Scaling::next_scale(bool overflowed) const {
  return call("next_scale", [&] { return scaler_->next_scale(overflowed); });
}

at::Tensor Scaling::as_tensor() const {
  return scale_on_device_.defined() ? scale_on_device_.to(at::kFloat)
                                    : at::full({}, scale_, at::kFloat);
}

void Scaling::read_scale() {
  if (!scaler_) return;
  const double wanted = call("scale", [&] { return scaler_->scale(); });
  // The loss is multiplied in float32, and the unscale must undo exactly that.
  scale_ = static_cast<float>(wanted);
  if (wanted > 0 && std::isnormal(static_cast<float>(wanted))) return;
  refuse_scaler(*scaler_, fmt::format("scale returned {}. Keep it between 1.2e-38 and 3.4e38, as "
                                      "with std::clamp in update.",
                                      wanted));
}

at::Tensor Scaling::scaled(const at::Tensor& loss, double factor) const {
  if (!scale_on_device_.defined() && scale_ * factor == 1) return loss;
  // A 16-bit loss could not hold its own scaled value.
  const at::Tensor wide = loss.to(c10::promoteTypes(loss.scalar_type(), at::kFloat));
  return scale_on_device_.defined() ? wide.mul(scale_on_device_.mul(factor))
                                    : wide.mul(scale_ * factor);
}

void Scaling::update(bool overflowed, double grad_norm) {
  if (!scaler_) return;
  scale_on_device_.reset();
  const std::optional<double> announced = next_scale(overflowed);
  const double before = scale_;
  call("update", [&] { scaler_->update(overflowed, grad_norm); });
  read_scale();
  has_moved_ = has_moved_ || scale_ != before;
  if (!announced || static_cast<float>(*announced) == scale_) return;
  refuse_scaler(*scaler_, fmt::format("next_scale announced {}, but update chose {}. Make them "
                                      "agree, or remove next_scale.",
                                      *announced, scale_));
}

void Scaling::run_ahead(const at::Tensor& overflowed) {
  if (!scaler_) return;
  const double after_step = static_cast<float>(next_scale(false).value_or(scale_));
  const double after_skip = static_cast<float>(next_scale(true).value_or(scale_));
  if (after_step == scale_ && after_skip == scale_) return;
  scale_on_device_ = at::full({}, after_step, overflowed.options().dtype(at::kDouble));
  scale_on_device_.masked_fill_(overflowed.ne(0), after_skip);
}

State Scaling::state_dict() const {
  State state;
  if (!scaler_) return state;
  const State own = call("state_dict", [&] { return scaler_->state_dict(); });
  state.set_part(scaler_->state_key(), own);
  if (own.empty() && has_moved_) state.set_number(kUnsavedScale + scaler_->state_key(), scale_);
  return state;
}

void Scaling::load_state_dict(const State& state) {
  if (!scaler_) return;
  if (const std::string key = kUnsavedScale + scaler_->state_key();
      state.contains(key) && state_dict().part(scaler_->state_key()).empty()) {
    const LossScaler& scaler = *scaler_;
    throw InputError(fmt::format(
        "{} had brought the loss scale to {:g}, but has no state_dict, so it cannot go on from "
        "there. Override its state_dict and load_state_dict; this run then resumes with a new "
        "scale.",
        class_name(typeid(scaler)), state.number(key)));
  }
  // The checkpoint may be from another precision, or another rule.
  if (const State own = state.part(scaler_->state_key()); !own.empty())
    call("load_state_dict", [&] { scaler_->load_state_dict(own); });
  read_scale();
}

}  // namespace fulmen::detail
