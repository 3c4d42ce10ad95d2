#include <c10/core/CPUAllocator.h>
#include <fulmen/cli/tensor_memory.h>

#include <mutex>
#include <unordered_map>

namespace fulmen::detail {
namespace {

// It gets and frees memory through the allocator before it, so either can free the other's.
struct CountingAllocator final : c10::Allocator {
  static CountingAllocator& instance() {
    // Never destroyed, since a tensor with static storage may outlive it.
    static auto* const kInstance = new CountingAllocator;
    return *kInstance;
  }

  static void release(void* data) {
    CountingAllocator& self = instance();
    const std::scoped_lock lock(self.mutex);
    if (const auto block = self.sizes.extract(data)) self.in_use -= block.mapped();
    self.inner->raw_deallocate(data);
  }

  c10::DataPtr allocate(size_t size) override {
    void* data = inner->raw_allocate(size);
    const std::scoped_lock lock(mutex);
    sizes[data] = size;
    in_use += size;
    peak = std::max(peak, in_use);
    return {data, data, &release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  c10::Allocator* inner = nullptr;
  std::mutex mutex;
  std::unordered_map<void*, size_t> sizes;
  size_t in_use = 0;
  size_t peak = 0;
};

}  // namespace

TensorMemoryMeter::TensorMemoryMeter() : previous_(c10::GetCPUAllocator()) {
  CountingAllocator& counter = CountingAllocator::instance();
  const std::scoped_lock lock(counter.mutex);
  counter.inner = previous_;
  counter.sizes.clear();
  counter.in_use = counter.peak = 0;
  c10::SetCPUAllocator(&counter);
}

TensorMemoryMeter::~TensorMemoryMeter() { c10::SetCPUAllocator(previous_); }

void TensorMemoryMeter::restart_peak() {
  CountingAllocator& counter = CountingAllocator::instance();
  const std::scoped_lock lock(counter.mutex);
  counter.peak = counter.in_use;
}

size_t TensorMemoryMeter::peak_bytes() {
  CountingAllocator& counter = CountingAllocator::instance();
  const std::scoped_lock lock(counter.mutex);
  return counter.peak;
}

}  // namespace fulmen::detail
