#pragma once

#include <bit>
#include <cstdint>
#include <limits>

namespace fulmen::detail {

/// e to the x, in arithmetic that a compiler can vectorize. It is within a few units in the last
/// place from -87 to 88, is 0 below that range and infinite above it, and keeps a NaN.
[[gnu::always_inline]] inline float exponential(float x) {
  // Adding this rounds to a whole number, which is left in the low bits.
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + kRounder;
  const float twos = shifted - kRounder;
  // ln 2 in two parts, of which the first multiplies exactly.
  const float rest = x - twos * 0.693359375F + twos * 2.12194440e-4F;
  const float high_terms = 1.0F / 24 + rest * (1.0F / 120 + rest * (1.0F / 720));
  const float series = 1 + rest * (1 + rest * (0.5F + rest * (1.0F / 6 + rest * high_terms)));
  const auto power_of_two = std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127U) << 23U);
  const float result = x > 88 ? std::numeric_limits<float>::infinity() : series * power_of_two;
  return x < -87 ? 0 : result;
}

}  // namespace fulmen::detail
