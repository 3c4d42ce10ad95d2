#include "simulated_gpu/memory.h"

#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "simulated_gpu/runtime.h"

namespace fulmen::simulated {
namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 62U;

struct Ledger {
  void add(c10::DeviceIndex gpu, int64_t bytes) {
    const std::scoped_lock lock(mutex);
    MemoryUse& use = by_gpu.at(gpu);
    use.in_use += bytes;
    use.peak = std::max(use.peak, use.in_use);
    use.highest = std::max(use.highest, use.in_use);
  }

  std::mutex mutex;
  std::array<MemoryUse, kMostGpus> by_gpu;
  std::map<const char*, size_t> pinned;
};

struct DeviceBlock {
  static void release(void* context) {
    const std::unique_ptr<DeviceBlock> block(static_cast<DeviceBlock*>(context));
    forever<Ledger>().add(block->gpu, -block->size);
  }

  c10::DataPtr host;
  int64_t size;
  c10::DeviceIndex gpu;
};

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    if (size > 0) std::memset(data, 0xff, size);
    return move_to_device({data, data, c10::free_cpu, c10::kCPU}, size, current_gpu());
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(host_address(to), host_address(from), count);
  }
};

struct PinnedAllocator final : c10::Allocator {
  static void release(void* data) {
    const std::scoped_lock lock(forever<Ledger>().mutex);
    forever<Ledger>().pinned.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t size) override {
    void* data = c10::alloc_cpu(size);
    const std::scoped_lock lock(forever<Ledger>().mutex);
    if (size > 0) forever<Ledger>().pinned[static_cast<char*>(data)] = size;
    return {data, data, release, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }
};

}  // namespace

// NOLINTBEGIN(performance-no-int-to-ptr)
void* host_address(const void* device_address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(device_address) & ~kDeviceBit);
}

c10::DataPtr move_to_device(c10::DataPtr host, size_t size, c10::DeviceIndex gpu) {
  const auto address = reinterpret_cast<uintptr_t>(host.get());
  forever<Ledger>().add(gpu, static_cast<int64_t>(size));
  return {reinterpret_cast<void*>(address != 0 ? address | kDeviceBit : 0),
          new DeviceBlock{std::move(host), static_cast<int64_t>(size), gpu}, DeviceBlock::release,
          c10::Device(c10::kCUDA, gpu)};
}
// NOLINTEND(performance-no-int-to-ptr)

c10::Allocator& device_allocator() { return forever<DeviceAllocator>(); }
c10::Allocator& pinned_allocator() { return forever<PinnedAllocator>(); }

bool is_pinned(const void* address) {
  auto& ledger = forever<Ledger>();
  const std::scoped_lock lock(ledger.mutex);
  const auto* byte = static_cast<const char*>(address);
  const auto after = ledger.pinned.upper_bound(byte);
  return after != ledger.pinned.begin() &&
         byte < std::prev(after)->first + std::prev(after)->second;
}

MemoryUse memory_use(c10::DeviceIndex gpu) {
  const std::scoped_lock lock(forever<Ledger>().mutex);
  return forever<Ledger>().by_gpu.at(gpu);
}

void reset_peak(c10::DeviceIndex gpu) {
  const std::scoped_lock lock(forever<Ledger>().mutex);
  MemoryUse& use = forever<Ledger>().by_gpu.at(gpu);
  use.peak = use.in_use;
}

}  // namespace fulmen::simulated
