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

  void add_user() {
    const std::scoped_lock lock(mutex);
    ++users;
    if (c10::GetCPUAllocator() == this) return;
    usual = c10::GetCPUAllocator();
    c10::SetCPUAllocator(this);
  }
  void remove_user() {
    const std::scoped_lock lock(mutex);
    if (--users > 0) return;
    malloc_trim(0);
    if (!leave_if_unused()) pool.trim();
  }
  // Not sooner, since oneDNN frees a block through whichever allocator is installed by then.
  bool leave_if_unused() {
    if (users > 0 || !pool.is_unused() || c10::GetCPUAllocator() != this) return false;
    c10::SetCPUAllocator(usual);
    pool.trim();
    return true;
  }

  c10::DataPtr allocate(size_t size) override {
    if (guards > 0) check_memory(size);
    const bool is_pooled = size >= kSmallestPooled && size < kLargestPooled;
    if (!is_pooled && !counts) return usual.load()->allocate(size);

    const std::scoped_lock lock(mutex);
    void* data = is_pooled && users > 0 ? pool.take(size) : nullptr;
    // LibTorch's own allocator also reports a lack of memory.
    if (data == nullptr) data = usual.load()->raw_allocate(size);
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
    if (self.pool.give_back(data)) {
      self.leave_if_unused();
    } else {
      self.usual.load()->raw_deallocate(data);
    }
  }

  void check_memory(size_t size) {
    unchecked += size + kBytesPerTensor;
    if (unchecked < kBytesPerCheck) return;
    unchecked = 0;
    require_memory(size, 2 * kBytesPerCheck, release_free_memory);
  }

  std::atomic<c10::Allocator*> usual = nullptr;
  std::mutex mutex;
  int users = 0;
  TensorPool pool;
  std::atomic<int> guards = 0;
  std::atomic<size_t> unchecked = 0;
  std::atomic<bool> counts = false;
  std::unordered_map<void*, size_t> counted;
  size_t in_use = 0;
  size_t peak = 0;
};

// glibc keeps freed blocks up to the size of the largest that it has had to unmap. `mallopt` would
// do that too, but cannot be undone.
void let_glibc_keep_blocks() {
  constexpr size_t kNearItsLimit = size_t{31} << 20U;
  void* volatile block = std::malloc(kNearItsLimit);
  std::free(block);
}

}  // namespace

void release_free_memory() {
  const std::scoped_lock lock(Allocator::instance().mutex);
  if (Allocator::instance().users == 0) return;
  Allocator::instance().pool.trim();
  malloc_trim(0);
}

MemoryGuard::MemoryGuard() {
  let_glibc_keep_blocks();
  Allocator::instance().add_user();
  ++Allocator::instance().guards;
}

MemoryGuard::~MemoryGuard() {
  --Allocator::instance().guards;
  Allocator::instance().remove_user();
}

TensorMemoryMeter::TensorMemoryMeter() {
  Allocator& allocator = Allocator::instance();
  allocator.add_user();
  const std::scoped_lock lock(allocator.mutex);
  allocator.counted.clear();
  allocator.in_use = allocator.peak = 0;
  allocator.counts = true;
}

TensorMemoryMeter::~TensorMemoryMeter() {
  Allocator::instance().counts = false;
  Allocator::instance().remove_user();
}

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
