#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <fmt/format.h>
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

}  // namespace

std::vector<Gradient> detail::gradients_of(const std::vector<NamedParameter>& parameters) {
  std::vector<Gradient> gradients;
  gradients.reserve(parameters.size());
  for (const auto& [name, parameter] : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.is_sparse() && !gradient.is_coalesced()) gradient = gradient.coalesce();
    gradients.push_back({name, parameter, gradient.is_sparse() ? gradient._values() : gradient});
  }
  return gradients;
}

std::vector<at::Tensor> detail::tensors_of(const std::vector<NamedParameter>& parameters) {
  std::vector<at::Tensor> tensors;
  tensors.reserve(parameters.size());
  for (const NamedParameter& parameter : parameters) tensors.push_back(parameter.tensor);
  return tensors;
}

std::vector<at::Tensor> detail::values_of(const std::vector<Gradient>& gradients) {
  std::vector<at::Tensor> values;
  values.reserve(gradients.size());
  for (const Gradient& gradient : gradients) values.push_back(gradient.values);
  return values;
}

// Read afresh each time: a hook may have changed or replaced `parameter.grad()` directly.
std::vector<Gradient> Gradients::entries() const { return detail::gradients_of(*parameters_); }

at::Tensor Gradients::norm(double p) const {
  if (std::isnan(p) || p <= 0)
    throw Error(fmt::format("Gradients: a norm's p must be above 0, not {}.", p));
  const std::vector<at::Tensor> values = detail::values_of(entries());
  return at::scalar_tensor(p == 2 ? detail::combined_norm(detail::scale_and_measure(values, 1))
                                  : detail::p_norm(values, p),
                           at::kDouble);
}

at::Tensor Gradients::clip_by_norm(double max_norm, double p) {
  check_threshold("clip_by_norm", max_norm);
  at::Tensor before = norm(p);
  const auto size = before.item<double>();
  if (!std::isfinite(size)) {
    skip_step("a hook made the gradients non-finite");
    return before;
  }
  // The 1e-6 is PyTorch's.
  const double factor = max_norm / (size + 1e-6);
  if (factor < 1) detail::scale_and_measure(detail::values_of(entries()), factor);
  return before;
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the gradients.
void Gradients::clip_by_value(double max_value) {
  check_threshold("clip_by_value", max_value);
  const c10::AutoGradMode no_grad(false);
  for (const Gradient& gradient : entries()) gradient.values.clamp_(-max_value, max_value);
}

void Gradients::skip_step(std::string reason) {
  if (!veto_) veto_ = std::move(reason);
}

}  // namespace fulmen
