#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
#include <fulmen/backend/device/backlog.h>
#include <fulmen/core/error.h>
#include <fulmen/precision/gradients.h>
#include <fulmen/precision/kernels.h>

#include <cmath>

namespace fulmen {
namespace {

void check_threshold(std::string_view function, double threshold) {
  if (threshold >= 0) return;
  throw Error(fmt::format("{}: the threshold must be 0 or more, not {}.", function, threshold));
}

// On a GPU the object is gone by then, so this comes before any member is touched.
void refuse_late_use() {
  if (!detail::Backlog::in_users_work) return;
  throw Error(
      "Gradients was used inside later or read_later, which a GPU calls after the step. Use it in "
      "the hook itself: compute with tensors there, or wait for a value with item().");
}

// A sparse one is coalesced first: an index that is listed twice would give a wrong norm.
at::Tensor values_in_gradient(const at::Tensor& parameter) {
  at::Tensor& gradient = parameter.mutable_grad();
  if (!gradient.is_sparse()) return gradient;
  if (!gradient.is_coalesced()) gradient = gradient.coalesce();
  return gradient._values();
}

}  // namespace

std::vector<at::Tensor> detail::gradient_values(const std::vector<NamedParameter>& parameters) {
  std::vector<at::Tensor> values;
  values.reserve(parameters.size());
  for (const auto& [name, parameter] : parameters) {
    if (parameter.grad().defined()) values.push_back(values_in_gradient(parameter));
  }
  return values;
}

std::vector<at::Tensor> detail::tensors_of(const std::vector<NamedParameter>& parameters) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(parameters.size());
  for (const NamedParameter& parameter : parameters) tensors.push_back(parameter.tensor);
  return tensors;
}

// Read afresh each time: a hook may have changed or replaced `parameter.grad()` directly.
std::vector<Gradient> Gradients::entries() const {
  refuse_late_use();
  std::vector<Gradient> gradients;
  gradients.reserve(parameters_->size());
  for (const auto& [name, parameter] : *parameters_) {
    if (parameter.grad().defined())
      gradients.push_back({name, parameter, values_in_gradient(parameter)});
  }
  return gradients;
}

at::Tensor Gradients::norm(double p) const {
  refuse_late_use();
  if (std::isnan(p) || p <= 0)
    throw Error(fmt::format("Gradients: a norm's p must be above 0, not {}.", p));
  const std::vector<at::Tensor> values = detail::gradient_values(*parameters_);
  if (detail::are_dense_on_one_gpu(values)) {
    const at::Tensor norm = detail::p_norm_on_device(values, p);
    return overflowed_.defined() ? norm.masked_fill(overflowed_.ne(0), NAN) : norm.cpu();
  }
  return at::scalar_tensor(p == 2 ? detail::combined_norm(detail::scale_and_measure(values, 1))
                                  : detail::p_norm(values, p),
                           at::kDouble);
}

at::Tensor Gradients::clip_by_norm(double max_norm, double p) {
  check_threshold("clip_by_norm", max_norm);
  return clip_by_norm(at::scalar_tensor(max_norm, at::kDouble), p);
}

at::Tensor Gradients::clip_by_norm(const at::Tensor& max_norm, double p) {
  if (!max_norm.defined() || max_norm.numel() != 1)
    throw Error("clip_by_norm: the threshold must be one number.");
  at::Tensor before = norm(p);
  if (!before.is_cpu()) {
    // A threshold below 0 gives NaN, which skips the step. After an overflow, nothing changes.
    const at::Tensor limit = max_norm.detach().reshape({}).to(at::kDouble);
    const at::Tensor factor =
        limit.masked_fill(limit.lt(0), NAN).div(before.add(detail::kClipEpsilon));
    detail::scale_all(detail::gradient_values(*parameters_),
                      factor.clamp_max(1).masked_fill(overflowed_.ne(0), 1));
    return before;
  }
  const auto size = before.item<double>();
  if (!std::isfinite(size)) {
    skip_step(detail::kSpoiledByHook);
    return before;
  }
  check_threshold("clip_by_norm", max_norm.item<double>());
  const double factor = detail::clip_factor(size, max_norm.item<double>());
  if (factor < 1) detail::scale_all(detail::gradient_values(*parameters_), factor);
  return before;
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the gradients.
void Gradients::clip_by_value(double max_value) {
  check_threshold("clip_by_value", max_value);
  const c10::AutoGradMode no_grad(false);
  for (const Gradient& gradient : entries()) gradient.values.clamp_(-max_value, max_value);
}

size_t Gradients::optimizer_index() const {
  refuse_late_use();
  return optimizer_index_;
}

bool Gradients::step_is_skipped() const {
  refuse_late_use();
  return veto_.has_value();
}

void Gradients::skip_step(std::string reason) {
  refuse_late_use();
  if (!veto_) veto_ = std::move(reason);
}

}  // namespace fulmen
