#pragma once

#include <fulmen/core/formats/json_file.h>
#include <fulmen/metrics/metric.h>

namespace fulmen::detail {

/// The metric that Python's export has put in the place of one of torchmetrics, as in
/// {"name": "F1Score", "average": "macro"}. Throws InputError with the bare cause.
std::shared_ptr<const Metric> metric_of_spec(const Json& spec);

}  // namespace fulmen::detail
