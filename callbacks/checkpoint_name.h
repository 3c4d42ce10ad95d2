#pragma once

#include <fulmen/trainer/metrics.h>

#include <set>

namespace fulmen::detail {

/// Fills in a pattern such as "{epoch}-{val_loss:.2f}". A metric that is absent counts as 0.
/// Throws OptionError when the pattern is malformed.
std::string checkpoint_name(const std::string& pattern, const Metrics& metrics,
                            bool with_metric_names);

/// The metrics that the pattern names. Throws OptionError if it is malformed.
std::set<std::string> metrics_in_name(const std::string& pattern);

}  // namespace fulmen::detail
