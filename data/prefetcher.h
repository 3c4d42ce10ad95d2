#pragma once

#include <fulmen/core/random.h>
#include <fulmen/data/batch.h>

#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <variant>

namespace fulmen::detail {

/// Loads batches on worker threads ahead of their use, and hands them out in order.
///
/// A load that draws from LibTorch's default generator would race with dropout for its numbers. It
/// is held up until `take` waits for it, so the draws come in the order that no thread would give.
class Prefetcher {
 public:
  struct Plan {
    /// The batches are numbered from `begin` to `end - 1`.
    int64_t begin;
    int64_t end;
    int64_t workers;
    /// The batches that each worker may be ahead.
    int64_t depth;
  };

  Prefetcher(std::function<Batch(int64_t)> load, const Plan& plan);
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  ~Prefetcher();

  /// The next batch, or whatever loading it threw. Call it at most `end - begin` times.
  Batch take();

 private:
  bool is_turn_of(int64_t index) const { return is_awaited_ && index == next_to_take_; }
  bool may_start_next() const;
  /// On a worker, ahead of each draw for that batch.
  void wait_for_turn(int64_t index);
  void work();
  void stop();

  std::function<Batch(int64_t)> load_;
  Plan plan_;
  at::Generator generator_ = OwnGenerator::current();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<int64_t, std::variant<Batch, std::exception_ptr>> ready_;
  int64_t next_to_start_;
  int64_t next_to_take_;
  bool has_loaded_ = false;
  bool stopping_ = false;
  bool is_awaited_ = false;
  bool draws_ = false;
  std::vector<std::thread> threads_;
};

/// Whether this thread is one of several workers of a loader.
bool is_one_of_several_workers();

}  // namespace fulmen::detail
