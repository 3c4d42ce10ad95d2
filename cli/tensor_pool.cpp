#include <c10/core/CPUAllocator.h>
#include <fulmen/cli/tensor_pool.h>

#include <map>
#include <mutex>
#include <set>
#include <sys/mman.h>
#include <unistd.h>
#include <unordered_map>

namespace fulmen::detail {
namespace {

constexpr size_t kSmallestPooled = size_t{64} << 10U;
constexpr size_t kLargestPooled = size_t{1} << 46U;
constexpr size_t kMappingUnit = size_t{32} << 20U;
constexpr size_t kCacheLine = 64;

size_t rounded_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// Takes the smallest gap that fits, and joins gaps that touch.
class TensorPool final : public c10::Allocator {
 public:
  static TensorPool& instance() {
    // Never destroyed, since a tensor with static storage may outlive it.
    static auto* const kInstance = new TensorPool;
    return *kInstance;
  }

  c10::DataPtr allocate(size_t size) override {
    // One line more, so that tensors of round sizes do not all compete for the same cache sets.
    char* data = size >= kSmallestPooled && size < kLargestPooled
                     ? take(rounded_up(size, kCacheLine) + kCacheLine)
                     : nullptr;
    // LibTorch's own allocator also reports a lack of memory.
    return data != nullptr ? c10::DataPtr(data, data, &release, c10::kCPU) : usual_->allocate(size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  void trim() {
    const std::scoped_lock lock(mutex_);
    const auto page = static_cast<size_t>(getpagesize());
    for (const auto& [start, size] : gaps_) {
      const auto address = reinterpret_cast<uintptr_t>(start);
      const size_t skipped = rounded_up(address, page) - address;
      if (size > skipped) madvise(start + skipped, (size - skipped) / page * page, MADV_DONTNEED);
    }
  }

 private:
  static void release(void* data) {
    TensorPool& pool = instance();
    const std::scoped_lock lock(pool.mutex_);
    const auto block = pool.in_use_.extract(data);
    block ? pool.add_gap(static_cast<char*>(data), block.mapped())
          : pool.usual_->raw_deallocate(data);
  }

  char* take(size_t size) {
    const std::scoped_lock lock(mutex_);
    if (by_size_.empty() || by_size_.rbegin()->first < size) {
      const size_t mapped = rounded_up(size, kMappingUnit);
      void* more =
          mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (more == MAP_FAILED) return nullptr;
      add_gap(static_cast<char*>(more), mapped);
    }
    const auto [room, start] = *by_size_.lower_bound({size, nullptr});
    remove_gap(start);
    // From the top, since Linux puts the next mapping below, where it can then join what is left.
    if (room > size) add_gap(start, room - size);
    return static_cast<char*>(in_use_.emplace(start + room - size, size).first->first);
  }

  size_t remove_gap(char* start) {
    const auto gap = gaps_.extract(start);
    if (gap) by_size_.erase({gap.mapped(), start});
    return gap ? gap.mapped() : 0;
  }

  void add_gap(char* start, size_t size) {
    size += remove_gap(start + size);
    if (auto before = gaps_.lower_bound(start); before != gaps_.begin()) {
      --before;
      if (before->first + before->second == start) {
        start = before->first;
        size += remove_gap(start);
      }
    }
    gaps_[start] = size;
    by_size_.emplace(size, start);
  }

  c10::Allocator* usual_ = c10::GetCPUAllocator();
  std::mutex mutex_;
  std::map<char*, size_t> gaps_;
  std::set<std::pair<size_t, char*>> by_size_;
  std::unordered_map<void*, size_t> in_use_;
};

}  // namespace

void install_tensor_pool() {
  // AddressSanitizer can guard only the blocks that it has handed out itself.
#ifndef __SANITIZE_ADDRESS__
  static std::once_flag once;
  std::call_once(once, [] { c10::SetCPUAllocator(&TensorPool::instance()); });
#endif
}

void trim_tensor_pool() { TensorPool::instance().trim(); }

}  // namespace fulmen::detail
