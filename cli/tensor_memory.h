#pragma once

#include <cstddef>
#include <cstdint>

namespace c10 {
struct Allocator;
}

namespace fulmen::detail {

/// Measures the most memory that the CPU tensors made during its life take at one time. Unlike the
/// process's size, that does not depend on what ran before. One may exist at a time.
class TensorMemoryMeter {
 public:
  TensorMemoryMeter();
  TensorMemoryMeter(const TensorMemoryMeter&) = delete;
  TensorMemoryMeter& operator=(const TensorMemoryMeter&) = delete;
  ~TensorMemoryMeter();

  static size_t peak_bytes();
  /// Forgets the peak so far; what is in use still counts.
  static void restart_peak();

 private:
  c10::Allocator* previous_;
};

}  // namespace fulmen::detail
