#pragma once

#include <fulmen/core/schema.h>

// Whether a lower or a higher value of a metric is better.
namespace fulmen::detail {

/// Adds the `mode` option of a class that monitors a metric.
void describe_mode(Schema& schema, std::optional<std::string>& mode);

/// "min" or "max": `mode` if it is set, or else what the metric's name says. Throws OptionError if
/// the name does not tell.
std::string mode_of(const std::string& metric, const std::optional<std::string>& mode);

}  // namespace fulmen::detail
