#pragma once

#include <cmath>
#include <span>

namespace fulmen::detail {

struct Sample {
  double x;
  double y;
};

/// Of the finite values of y; NaN if there are none.
inline double mean_of(std::span<const Sample> samples) {
  double sum = 0;
  double count = 0;
  for (const Sample& sample : samples) {
    if (!std::isfinite(sample.y)) continue;
    sum += sample.y;
    ++count;
  }
  return count > 0 ? sum / count : NAN;
}

}  // namespace fulmen::detail
