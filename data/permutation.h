#pragma once

#include <cstdint>

namespace fulmen::detail {

/// A shuffled order of 0 to size - 1 that takes no memory and can be entered at any position.
class Permutation {
 public:
  Permutation(int64_t size, uint64_t seed);
  int64_t operator[](int64_t position) const;

 private:
  uint64_t size_;
  uint64_t seed_;
  unsigned half_bits_;
};

}  // namespace fulmen::detail
