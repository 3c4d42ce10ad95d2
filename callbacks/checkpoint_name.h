#pragma once

#include <fulmen/trainer/metrics.h>

namespace fulmen::detail {

/// Fills in a pattern such as "{epoch}-{val_loss:.2f}". A metric that is absent counts as 0.
/// Throws OptionError when the pattern is malformed.
std::string checkpoint_name(const std::string& pattern, const Metrics& metrics,
                            bool with_metric_names);

}  // namespace fulmen::detail
