#pragma once

#include <fulmen/metrics/metric.h>

namespace fulmen {

// These take one prediction for each number of the target.

struct MeanAbsoluteError : Metric {
  void update(MetricState& state, const at::Tensor& preds, const at::Tensor& target) const override;
  at::Tensor compute(const MetricState& state) const override;
};

struct MeanSquaredError : Metric {
  void update(MetricState& state, const at::Tensor& preds, const at::Tensor& target) const override;
  at::Tensor compute(const MetricState& state) const override;
};

struct RootMeanSquaredError : MeanSquaredError {
  at::Tensor compute(const MetricState& state) const override;
};

/// The coefficient of determination. For a target of [samples, outputs], the mean over the outputs.
struct R2Score : Metric {
  void update(MetricState& state, const at::Tensor& preds, const at::Tensor& target) const override;
  at::Tensor compute(const MetricState& state) const override;
};

/// Of logits whose last dimension is the vocabulary, and the tokens that they are to predict.
class Perplexity : public Metric {
 public:
  explicit Perplexity(int64_t ignore_index = -100) : ignore_index_(ignore_index) {}
  void update(MetricState& state, const at::Tensor& preds, const at::Tensor& target) const override;
  at::Tensor compute(const MetricState& state) const override;

 private:
  int64_t ignore_index_;
};

}  // namespace fulmen
