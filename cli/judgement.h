#pragma once

#include <fulmen/cli/compare_options.h>
#include <fulmen/trainer/metrics.h>

namespace fulmen::detail {

/// One precision's run from one seed.
struct Trial {
  /// The mean training loss of each window.
  std::vector<double> losses;
  Metrics final_metrics;
  int64_t skipped_steps = 0;
  double seconds_per_step = 0;
  size_t peak_bytes = 0;
  /// Why the run ended early, if it did.
  std::string failure;
};

struct Contender {
  /// The precision, and its 16-bit type if `amp.dtype` has changed that.
  std::string name;
  std::vector<Trial> trials;
};

struct Judgement {
  std::string report;
  /// A precision failed, or is worse than the first by more than the tolerance and the spread.
  bool any_worse = false;
};

/// Judges each contender against the first.
Judgement judge(const std::vector<Contender>& contenders, const CompareOptions& options);

}  // namespace fulmen::detail
