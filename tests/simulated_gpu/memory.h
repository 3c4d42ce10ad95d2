#pragma once

#include <c10/core/Allocator.h>

// Device memory is the host's, under an address that no CPU can load from.
namespace fulmen::simulated {

void* host_address(const void* device_address);

/// Memory on this thread's GPU. It starts as NaN, in every floating-point type.
c10::Allocator& device_allocator();
/// Makes the host's memory part of a GPU's.
c10::DataPtr move_to_device(c10::DataPtr host, size_t size, c10::DeviceIndex gpu);

c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);

struct MemoryUse {
  int64_t in_use = 0;
  /// Since `reset_peak`, and since the process began.
  int64_t peak = 0;
  int64_t highest = 0;
};
MemoryUse memory_use(c10::DeviceIndex gpu);
void reset_peak(c10::DeviceIndex gpu);

}  // namespace fulmen::simulated
