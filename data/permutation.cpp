#include <fulmen/core/random.h>
#include <fulmen/data/permutation.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace fulmen::detail {

// With fewer than 3 bits a half, the network would reach too few of a small set's orders.
Permutation::Permutation(int64_t size, uint64_t seed)
    : size_(size),
      seed_(seed),
      half_bits_(std::max(3U, (static_cast<unsigned>(std::bit_width(size_)) + 1) / 2)) {}

// A Feistel network permutes all numbers of 2 * half_bits_ bits. Applying it until the result is
// in range again permutes the range.
int64_t Permutation::operator[](int64_t position) const {
  constexpr uint64_t kRounds = 8;
  const uint64_t mask = (uint64_t{1} << half_bits_) - 1;
  auto value = static_cast<uint64_t>(position);
  while (true) {
    uint64_t left = value >> half_bits_;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (mix(seed_, right * kRounds + round) & mask));
    }
    value = left << half_bits_ | right;
    if (value < size_) return static_cast<int64_t>(value);
  }
}

}  // namespace fulmen::detail
