#pragma once

#include <fulmen/trainer/module.h>

namespace fulmen {

struct MetricSetOptions {
  /// For validation and test. Names such as "auroc", "f1_weighted" or "top_5_accuracy".
  std::vector<std::string> metrics;
  std::vector<std::string> train_metrics;

  void describe(Schema& schema);
};

/// The metrics that a module's options name.
class MetricSet {
 public:
  /// Throws OptionError for a name that is no metric.
  explicit MetricSet(const MetricSetOptions& options);

  /// From then on, a standardized target is scored in its own units, and of two classes the
  /// data's positive one.
  void configure_for_data(const DataInfo& info);
  /// Whether `log` has any use for the predictions of "train", "val" or "test".
  bool has_any(std::string_view split) const { return !of(split).empty(); }
  /// Logs each as `<split>_<name>`. `output` holds a classifier's logits, or real predictions.
  void log(Module& module, const std::string& split, at::Tensor output, at::Tensor target,
           bool is_probability = false) const;

 private:
  struct Entry {
    std::string name;
    std::shared_ptr<const Metric> of_logits, of_probabilities;
  };
  using Named = std::vector<Entry>;
  const Named& of(std::string_view split) const {
    return split == "train" ? training_ : evaluation_;
  }

  MetricSetOptions options_;
  Named evaluation_;
  Named training_;
  double target_mean_ = 0;
  double target_std_ = 1;
};

}  // namespace fulmen
