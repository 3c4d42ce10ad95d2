#include <ATen/Parallel.h>
#include <fulmen/precision/chunks.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

constexpr size_t kChunkSize = 16384;
// What it costs to start on a chunk, in elements.
constexpr int64_t kChunkOverhead = 128;
constexpr int64_t kLeastWorkPerThread = 32768;

}  // namespace

void Chunks::add(size_t tensor, size_t elements) {
  for (size_t start = 0; start < elements; start += kChunkSize) {
    chunks_.push_back({tensor, start, std::min(kChunkSize, elements - start), work_});
    work_ += static_cast<int64_t>(chunks_.back().count) + kChunkOverhead;
  }
}

void Chunks::run(Order order, c10::function_ref<void(const Chunk&, size_t)> work) const {
  const auto first_from = [this](int64_t work_before) {
    return static_cast<size_t>(
        std::ranges::lower_bound(chunks_, work_before, {}, &Chunk::work_before) - chunks_.begin());
  };
  const int64_t least = order == Order::forward_on_one_thread ? work_ : kLeastWorkPerThread;
  at::parallel_for(0, work_, least, [&](int64_t begin, int64_t end) {
    const size_t first = first_from(begin);
    const size_t count = first_from(end) - first;
    for (size_t done = 0; done < count; ++done) {
      const size_t number = first + (order == Order::backward ? count - 1 - done : done);
      work(chunks_[number], number);
    }
  });
}

}  // namespace fulmen::detail
