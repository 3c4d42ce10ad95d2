#pragma once

#include <fulmen/data/batch.h>

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace fulmen::detail {

/// Loads batches `begin` to `end - 1` in order on a thread, at most `depth` ahead of their use.
///
/// A load that draws from LibTorch's global generator would race with dropout for its numbers. It
/// is held up until `take` waits for it, so the draws come in the order that no thread would give.
class Prefetcher {
 public:
  Prefetcher(std::function<Batch(int64_t)> load, int64_t begin, int64_t end, int64_t depth);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  /// The next batch, or whatever loading it threw. Call it at most `end - begin` times.
  Batch take();

 private:
  /// On the thread, ahead of each such draw.
  void wait_for_turn();
  void work(const std::function<Batch(int64_t)>& load, int64_t begin, int64_t end, int64_t depth);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> ready_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  bool is_awaited_ = false;
  bool draws_ = false;
  std::thread thread_;
};

}  // namespace fulmen::detail
