#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace fulmen {

class Metric;
struct ClassMetricOptions;

namespace detail {

std::vector<std::string> built_in_metric_names();

/// By its name in a config or in torchmetrics. Null for any other, or if it lacks these options.
std::shared_ptr<const Metric> built_in_metric(const std::string& name,
                                              const ClassMetricOptions& options);

/// The metric for a name such as "auroc", "f1_weighted" or "top_5_accuracy". Throws OptionError
/// about `option`.
std::shared_ptr<const Metric> metric_named(const std::string& name, const std::string& option,
                                           int64_t pos_label, bool from_logits);

}  // namespace detail
}  // namespace fulmen
