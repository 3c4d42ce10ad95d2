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
class Prefetcher {
 public:
  Prefetcher(std::function<Batch(int64_t)> load, int64_t begin, int64_t end, int64_t depth);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  /// The next batch, or whatever loading it threw. Call it at most `end - begin` times.
  Batch take();

 private:
  void work(const std::function<Batch(int64_t)>& load, int64_t begin, int64_t end, int64_t depth);

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Batch> ready_;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace fulmen::detail
