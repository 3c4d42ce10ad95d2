#pragma once

#include <cstddef>

// fulmen's allocator of CPU tensors, which pools, guards and counts. It is installed while one of
// these objects, or a tensor from its pool, lives. Freed memory then stays in the process: each
// step frees what the next one needs, and glibc would hand that to the system, to be faulted in and
// zeroed again.
namespace fulmen::detail {

/// Linux grants more memory than it has, and kills the process without a word once that is used.
/// While this lives, a tensor that would lead there is refused with an Error.
class MemoryGuard {
 public:
  MemoryGuard();
  MemoryGuard(const MemoryGuard&) = delete;
  MemoryGuard& operator=(const MemoryGuard&) = delete;
  ~MemoryGuard();
};

/// Gives the system what freed tensors have left in the process.
void release_free_memory();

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
};

}  // namespace fulmen::detail
