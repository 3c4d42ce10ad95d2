#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace fulmen {

class Metric;

namespace detail {

/// Lets configs name a metric of the user's, in this process.
void register_metric(const std::string& name, std::shared_ptr<const Metric> metric);

/// The metric for a name such as "auroc", "f1_weighted" or "top_5_accuracy". One for classes
/// takes logits. Throws OptionError about `option`.
std::shared_ptr<const Metric> metric_named(const std::string& name, const std::string& option,
                                           int64_t pos_label);

}  // namespace detail
}  // namespace fulmen
