#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <fulmen/plugins/window.h>
#include <fulmen/precision/kernels.h>

namespace fulmen::detail {

double Window::add(double weight, double share, double scale,
                   const std::vector<NamedParameter>& parameters) {
  if (!has_gradients()) {
    estimate_ = weight / share;
  } else if (weight > estimate_) {
    // No batch may meet more than the whole scale, so raise the estimate and shrink what is there.
    scale_and_measure(gradient_values(parameters), estimate_ * share / weight);
    estimate_ = weight / share;
  }
  total_weight_ += weight;
  return scale * (weight / estimate_);
}

State Window::save(double scale, const std::vector<NamedParameter>& parameters) const {
  State state;
  state.set_number("scale", scale);
  state.set_number("estimate", estimate_);
  state.set_number("total_weight", total_weight_);
  state.set_number("weighted_loss", weighted_loss_);
  for (const auto& [name, parameter] : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined()) continue;
    state.set_tensor("gradient." + name, gradient.is_sparse() ? gradient._values() : gradient);
    if (gradient.is_sparse()) state.set_tensor("indices." + name, gradient._indices());
  }
  return state;
}

void Window::load(const State& state, double scale, const std::vector<NamedParameter>& parameters) {
  estimate_ = state.number("estimate");
  total_weight_ = state.number("total_weight");
  weighted_loss_ = state.number("weighted_loss");
  for (const auto& [name, parameter] : parameters) {
    const std::string key = "gradient." + name;
    if (!state.contains(key)) continue;
    // The run may resume in a precision with another scale.
    const at::Tensor values =
        state.tensor(key)
            .to(parameter.device(), c10::promoteTypes(parameter.scalar_type(), at::kFloat))
            .mul(scale / state.number("scale"));
    if (!state.contains("indices." + name)) {
      // In the layout that it had, on which the order of later sums depends.
      parameter.mutable_grad() = at::empty_like(parameter).copy_(values);
      continue;
    }
    const at::Tensor indices = state.tensor("indices." + name).to(parameter.device());
    at::_validate_sparse_coo_tensor_args(indices, values, parameter.sizes());
    parameter.mutable_grad() = at::sparse_coo_tensor(indices, values, parameter.sizes());
  }
}

}  // namespace fulmen::detail
