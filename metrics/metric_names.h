#pragma once

#include <memory>
#include <string>

namespace fulmen {

class Metric;

namespace detail {

struct NamedMetric {
  std::shared_ptr<const Metric> metric;
  /// A model that knows its outputs for logits gives such a metric their softmax.
  bool takes_probabilities = false;
};

/// Lets configs name a metric of the user's, in this process.
void register_metric(const std::string& name, std::shared_ptr<const Metric> metric);

/// The metric for a name such as "auroc", "f1_weighted" or "top_5_accuracy". Throws OptionError
/// about `option`.
NamedMetric metric_named(const std::string& name, const std::string& option);

}  // namespace detail
}  // namespace fulmen
