#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace fulmen::detail {

/// The numbers index what `split_rows` returns.
enum class Split : uint8_t { train, val, test, predict };

/// The rows to train, validate and test on, each in order. `strata` has each row's class, all 0
/// where there are none, and -1 for a row to leave out. Every class gives the same share of its
/// rows, and keeps at least one for training.
std::array<std::vector<int64_t>, 3> split_rows(const std::vector<int32_t>& strata,
                                               double val_fraction, double test_fraction,
                                               uint64_t seed);

}  // namespace fulmen::detail
