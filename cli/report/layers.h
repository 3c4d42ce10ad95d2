#pragma once

#include <fulmen/cli/report/run_log.h>

namespace fulmen::detail {

/// What GradientMonitor has logged of one layer.
struct LayerSummary {
  std::string name;
  std::span<const Sample> norms;
  /// Means over the run.
  double underflow = 0;
  double zeros = 0;
  /// In doublings of the loss scale. Unset if every value was always zero.
  std::optional<double> least_headroom;
  size_t first_overflows = 0;
};

/// By name, with "h.2" before "h.10".
std::vector<LayerSummary> layers_of(const RunLog& run);

}  // namespace fulmen::detail
