#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/where.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/backend/device/index_check.h>
#include <fulmen/core/error.h>
#include <fulmen/metrics/regression.h>

#include <cmath>

namespace fulmen {
namespace {

[[noreturn]] void refuse_shapes(const at::Tensor& preds, const at::Tensor& target,
                                std::string_view advice) {
  throw InputError(
      fmt::format("a metric got predictions of shape [{}] for a target of shape [{}]. {}",
                  fmt::join(preds.sizes(), ", "), fmt::join(target.sizes(), ", "), advice));
}

// Subtracting [n] from [n, 1] would broadcast to [n, n].
at::Tensor errors_of(const at::Tensor& preds, const at::Tensor& target) {
  if (preds.squeeze().sizes() != target.squeeze().sizes())
    refuse_shapes(preds, target, "It is for regression, and needs one prediction for each number.");
  return preds.reshape_as(target).to(at::kDouble) - target.to(at::kDouble);
}

void add_to_mean(MetricState& state, const at::Tensor& values) {
  state.add("total", values.sum());
  state.add("count", values.new_full({}, values.numel()));
}

}  // namespace

void MeanAbsoluteError::update(MetricState& state, const at::Tensor& preds,
                               const at::Tensor& target) const {
  add_to_mean(state, errors_of(preds, target).abs());
}

at::Tensor MeanAbsoluteError::compute(const MetricState& state) const {
  return state["total"] / state["count"];
}

void MeanSquaredError::update(MetricState& state, const at::Tensor& preds,
                              const at::Tensor& target) const {
  add_to_mean(state, errors_of(preds, target).square());
}

at::Tensor MeanSquaredError::compute(const MetricState& state) const {
  return state["total"] / state["count"];
}

at::Tensor RootMeanSquaredError::compute(const MetricState& state) const {
  return MeanSquaredError::compute(state).sqrt();
}

void R2Score::update(MetricState& state, const at::Tensor& preds, const at::Tensor& target) const {
  const auto by_output = [](const at::Tensor& values) {
    return values.dim() < 2 ? values.reshape({values.numel(), 1}) : values.flatten(1);
  };
  state.add("squared_errors", by_output(errors_of(preds, target)).square().sum(0));
  // Sums of squares would lose the variance of a target that lies far from 0.
  state.append("target", by_output(target));
}

at::Tensor R2Score::compute(const MetricState& state) const {
  const at::Tensor target = state["target"].to(at::kDouble);
  const at::Tensor errors = state["squared_errors"];
  const at::Tensor spread = (target - target.mean(0)).square().sum(0);
  if (target.size(0) < 2) return errors.new_full({}, NAN);
  return at::where(spread.eq(0), errors.eq(0).to(at::kDouble), (errors / spread).neg() + 1).mean();
}

void Perplexity::update(MetricState& state, const at::Tensor& preds,
                        const at::Tensor& target) const {
  if (preds.dim() < 2 || preds.numel() != target.numel() * preds.size(-1))
    refuse_shapes(preds, target, "Perplexity needs a row of logits for each token.");
  const at::Tensor tokens =
      detail::checked_targets(target.flatten().to(at::kLong), preds.size(-1), ignore_index_);
  const at::Tensor logits =
      preds.flatten(0, -2).to(c10::promoteTypes(preds.scalar_type(), at::kFloat));
  state.add("total", at::cross_entropy_loss(logits, tokens, {}, at::Reduction::None, ignore_index_)
                         .sum(at::kDouble));
  state.add("count", tokens.ne(ignore_index_).sum());
}

at::Tensor Perplexity::compute(const MetricState& state) const {
  return (state["total"] / state["count"]).exp();
}

}  // namespace fulmen
