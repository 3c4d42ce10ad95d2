#include <c10/core/CPUAllocator.h>
#include <fulmen/backend/allocator.h>
#include <fulmen/backend/memory_limit.h>
#include <fulmen/backend/tensor_pool.h>

#include <atomic>
#include <malloc.h>
#include <mutex>

namespace fulmen::detail {
namespace {

constexpr size_t kSmallestPooled = size_t{64} << 10U;
constexpr size_t kLargestPooled = size_t{1} << 46U;
// Memory is looked at once for this many bytes of tensors, and twice as many must be left.
constexpr size_t kBytesPerCheck = size_t{128} << 20U;
// What a small tensor and the module around it take besides.
constexpr size_t kBytesPerTensor = 4096;

struct Allocator final : c10::Allocator {
  static Allocator& instance() {
    // Never destroyed, since a tensor with static storage may outlive it.
    static auto* const kInstance = new Allocator;
    return *kInstance;
  }

  Allocator() {
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    c10::SetCPUAllocator(this);
    is_installed = true;
  }

  c10::DataPtr allocate(size_t size) override {
    if (guards > 0) check_memory(size);
    const bool is_pooled = size >= kSmallestPooled && size < kLargestPooled;
    if (!is_pooled && !counts) return usual->allocate(size);

    const std::scoped_lock lock(mutex);
    void* data = is_pooled ? pool.take(size) : nullptr;
    // LibTorch's own allocator also reports a lack of memory.
    if (data == nullptr) data = usual->raw_allocate(size);
    if (counts) {
      counted[data] = size;
      peak = std::max(peak, in_use += size);
    }
    return {data, data, &release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  static void release(void* data) {
    Allocator& self = instance();
    const std::scoped_lock lock(self.mutex);
    if (const auto block = self.counted.extract(data)) self.in_use -= block.mapped();
    if (!self.pool.give_back(data)) self.usual->raw_deallocate(data);
  }

  void check_memory(size_t size) {
    unchecked += size + kBytesPerTensor;
    if (unchecked < kBytesPerCheck) return;
    unchecked = 0;
    require_memory(size, 2 * kBytesPerCheck, release_free_memory);
  }

  inline static std::atomic<bool> is_installed = false;
  c10::Allocator* usual = c10::GetCPUAllocator();
  std::mutex mutex;
  TensorPool pool;
  std::atomic<int> guards = 0;
  std::atomic<size_t> unchecked = 0;
  std::atomic<bool> counts = false;
  std::unordered_map<void*, size_t> counted;
  size_t in_use = 0;
  size_t peak = 0;
};

}  // namespace

void release_free_memory() {
  if (!Allocator::is_installed) return;
  const std::scoped_lock lock(Allocator::instance().mutex);
  Allocator::instance().pool.trim();
  malloc_trim(0);
}

MemoryGuard::MemoryGuard() { ++Allocator::instance().guards; }
MemoryGuard::~MemoryGuard() { --Allocator::instance().guards; }

TensorMemoryMeter::TensorMemoryMeter() {
  Allocator& allocator = Allocator::instance();
  const std::scoped_lock lock(allocator.mutex);
  allocator.counted.clear();
  allocator.in_use = allocator.peak = 0;
  allocator.counts = true;
}

TensorMemoryMeter::~TensorMemoryMeter() { Allocator::instance().counts = false; }

void TensorMemoryMeter::restart_peak() {
  Allocator& allocator = Allocator::instance();
  const std::scoped_lock lock(allocator.mutex);
  allocator.peak = allocator.in_use;
}

size_t TensorMemoryMeter::peak_bytes() {
  Allocator& allocator = Allocator::instance();
  const std::scoped_lock lock(allocator.mutex);
  return allocator.peak;
}

}  // namespace fulmen::detail
