#include <ATen/Parallel.h>
#include <fulmen/data/prefetcher.h>

#include <omp.h>

namespace fulmen::detail {
namespace {

// A second team of OpenMP threads would fight the training step for the same cores.
void use_one_core_on_this_thread() {
  // LibTorch sets a thread's count on first use; get that over with, or it would undo ours.
  at::get_num_threads();
  omp_set_num_threads(1);
}

}  // namespace

Prefetcher::Prefetcher(std::function<Batch(int64_t)> load, int64_t begin, int64_t end,
                       int64_t depth)
    : thread_(&Prefetcher::work, this, std::move(load), begin, end, depth) {}

Prefetcher::~Prefetcher() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Prefetcher::work(const std::function<Batch(int64_t)>& load, int64_t begin, int64_t end,
                      int64_t depth) {
  try {
    use_one_core_on_this_thread();
    for (int64_t index = begin; index < end; ++index) {
      Batch batch = load(index);
      std::unique_lock lock(mutex_);
      ready_.push_back(std::move(batch));
      changed_.notify_all();
      changed_.wait(lock, [&] { return stopping_ || std::ssize(ready_) < depth; });
      if (stopping_) return;
    }
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::current_exception();
    changed_.notify_all();
  }
}

Batch Prefetcher::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !ready_.empty() || failure_; });
  if (ready_.empty()) std::rethrow_exception(failure_);
  Batch batch = std::move(ready_.front());
  ready_.pop_front();
  changed_.notify_all();
  return batch;
}

}  // namespace fulmen::detail
