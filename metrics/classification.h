#pragma once

#include <fulmen/metrics/metric.h>

// The target holds class labels. The predictions are logits or probabilities, as [samples, classes]
// or, for class 1 of two, as [samples]. Where no ranking is needed, they may be labels too.
namespace fulmen {

class Schema;

struct ClassMetricOptions {
  /// "binary" for one class of two, "micro", "macro", "weighted", or "none" for a value per class.
  /// Unset, accuracy is micro; the others are binary for two classes, and macro for more.
  std::optional<std::string> average;
  int64_t top_k = 1;
  /// For a lone score: the probability above which it means class 1.
  double threshold = 0.5;
  /// Needed only for predictions that are labels of more than two classes.
  std::optional<int64_t> num_classes;
  int64_t ignore_index = -100;
  /// Of two classes, the one that "binary" scores. A lone score is still that of class 1.
  int64_t pos_label = 1;
  /// The scores are logits, even if all lie between 0 and 1.
  bool from_logits = false;

  void describe(Schema& schema);
};

namespace detail {

/// A metric of each class's counts of true, predicted and correct samples.
class CountingMetric : public Metric {
 public:
  explicit CountingMetric(const ClassMetricOptions& options = {});
  void update(MetricState& state, const at::Tensor& preds, const at::Tensor& target) const override;

 protected:
  /// The correct samples over a mix of the predicted and the true ones.
  at::Tensor score(const MetricState& state, double share_of_predicted,
                   const std::string& default_average = "") const;

 private:
  ClassMetricOptions options_;
};

/// A metric of the order of the scores. It keeps every score until the epoch ends.
class RankingMetric : public Metric {
 public:
  explicit RankingMetric(const ClassMetricOptions& options = {});
  void update(MetricState& state, const at::Tensor& preds, const at::Tensor& target) const override;

 protected:
  /// The false and true positives at each distinct score, from the highest down.
  struct Positives {
    at::Tensor wrong;
    at::Tensor right;
  };
  using PerClass = at::Tensor (*)(const Positives&);

  at::Tensor score(const MetricState& state, bool skips_absent_classes, PerClass of_class) const;
  std::vector<at::Tensor> lines(const MetricState& state, PerClass of_class) const;

 private:
  std::vector<at::Tensor> for_each_class(const MetricState& state, PerClass of_class) const;

  ClassMetricOptions options_;
};

}  // namespace detail

struct Accuracy : detail::CountingMetric {
  using CountingMetric::CountingMetric;
  at::Tensor compute(const MetricState& state) const override { return score(state, 0, "micro"); }
};

struct Precision : detail::CountingMetric {
  using CountingMetric::CountingMetric;
  at::Tensor compute(const MetricState& state) const override { return score(state, 1); }
};

struct Recall : detail::CountingMetric {
  using CountingMetric::CountingMetric;
  at::Tensor compute(const MetricState& state) const override { return score(state, 0); }
};

struct F1Score : detail::CountingMetric {
  using CountingMetric::CountingMetric;
  at::Tensor compute(const MetricState& state) const override { return score(state, 0.5); }
};

/// Counts with a row for each true class, and a column for each predicted one.
class ConfusionMatrix : public Metric {
 public:
  explicit ConfusionMatrix(const ClassMetricOptions& options = {});
  void update(MetricState& state, const at::Tensor& preds, const at::Tensor& target) const override;
  at::Tensor compute(const MetricState& state) const override;

 private:
  ClassMetricOptions options_;
};

/// The area under the ROC curve, of each class against the rest.
struct AUROC : detail::RankingMetric {
  using RankingMetric::RankingMetric;
  at::Tensor compute(const MetricState& state) const override;
  std::optional<MetricCurves> curves(const MetricState& state) const override;
};

struct AveragePrecision : detail::RankingMetric {
  using RankingMetric::RankingMetric;
  at::Tensor compute(const MetricState& state) const override;
  std::optional<MetricCurves> curves(const MetricState& state) const override;
};

}  // namespace fulmen
