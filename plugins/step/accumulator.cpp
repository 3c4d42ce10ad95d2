#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <fmt/format.h>
#include <fulmen/plugins/step/accumulator.h>
#include <fulmen/precision/kernels.h>

namespace fulmen::detail {

double Accumulator::add(double weight, double share,
                        const std::vector<NamedParameter>& parameters) {
  if (estimate_ == 0) {
    estimate_ = weight / share;
  } else if (weight > estimate_) {
    // No batch may meet more than the whole scale, so raise the estimate and shrink what is there.
    scale_all(gradient_values(parameters), estimate_ * share / weight);
    estimate_ = weight / share;
  }
  total_weight_ += weight;
  return weight / estimate_;
}

void Accumulator::raise_estimate(double estimate, const std::vector<NamedParameter>& parameters) {
  if (estimate_ > 0) scale_all(gradient_values(parameters), estimate_ / estimate);
  estimate_ = estimate;
}

double Accumulator::join(const LossTotals& all) {
  const double factor = estimate_ > 0 ? estimate_ / all.weight : 1;
  estimate_ = total_weight_ = all.weight;
  weighted_loss_ = all.weighted_loss;
  return factor;
}

State Accumulator::save(double scale, const std::vector<NamedParameter>& parameters) const {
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

void Accumulator::load(const State& state, double scale,
                       const std::vector<NamedParameter>& parameters) {
  *this = {};
  absorb(state, scale, parameters);
  for (int64_t rank = 0; state.contains(fmt::format("also.{}.scale", rank)); ++rank)
    absorb(state.part(fmt::format("also.{}", rank)), scale, parameters);
}

void Accumulator::absorb(const State& state, double scale,
                         const std::vector<NamedParameter>& parameters) {
  if (state.number("estimate") == 0) return;
  if (estimate_ == 0) estimate_ = state.number("estimate");
  total_weight_ += state.number("total_weight");
  weighted_loss_ += state.number("weighted_loss");
  // The run may resume in a precision with another scale.
  const double factor = scale / state.number("scale") * (state.number("estimate") / estimate_);
  for (const auto& [name, parameter] : parameters) {
    const std::string key = "gradient." + name;
    if (!state.contains(key)) continue;
    at::Tensor gradient =
        state.tensor(key)
            .to(parameter.device(), c10::promoteTypes(parameter.scalar_type(), at::kFloat))
            .mul(factor);
    if (state.contains("indices." + name)) {
      const at::Tensor indices = state.tensor("indices." + name).to(parameter.device());
      at::_validate_sparse_coo_tensor_args(indices, gradient, parameter.sizes());
      gradient = at::sparse_coo_tensor(indices, gradient, parameter.sizes());
    }
    if (parameter.grad().defined()) gradient = gradient.to_dense().add(parameter.grad().to_dense());
    // In the layout that it had, on which the order of later sums depends.
    parameter.mutable_grad() =
        gradient.is_sparse() ? gradient : at::empty_like(parameter).copy_(gradient);
  }
}

}  // namespace fulmen::detail
