#include <ATen/Parallel.h>
#include <fulmen/core/random.h>
#include <fulmen/data/prefetcher.h>

#include <omp.h>

namespace fulmen::detail {
namespace {

thread_local bool has_fellow_workers = false;

// A second team of OpenMP threads would fight the training step for the same cores.
void use_one_core_on_this_thread() {
  // LibTorch sets a thread's count on first use; get that over with, or it would undo ours.
  at::get_num_threads();
  omp_set_num_threads(1);
}

}  // namespace

bool is_one_of_several_workers() { return has_fellow_workers; }

Prefetcher::Prefetcher(std::function<Batch(int64_t)> load, const Plan& plan)
    : load_(std::move(load)), plan_(plan), next_to_start_(plan.begin), next_to_take_(plan.begin) {
  try {
    while (std::ssize(threads_) < std::min(plan.workers, plan.end - plan.begin))
      threads_.emplace_back(&Prefetcher::work, this);
  } catch (...) {
    stop();
    throw;
  }
}

Prefetcher::~Prefetcher() { stop(); }

void Prefetcher::stop() {
  const OwnGenerator of_the_run(generator_);
  // A load that was held up now runs to its end, and its draws must not count.
  const State random = random_state(c10::kCPU);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
  if (draws_) restore_random_state(random, c10::kCPU);
}

void Prefetcher::wait_for_turn(int64_t index) {
  std::unique_lock lock(mutex_);
  draws_ = true;
  changed_.wait(lock, [&] { return stopping_ || is_turn_of(index); });
}

// A data set that draws may also seed the generator, which no kernel sees. So the first batch,
// which shows whether it draws, is loaded alone.
bool Prefetcher::may_start_next() const {
  if (draws_ || !has_loaded_) return is_turn_of(next_to_start_);
  return (next_to_start_ - next_to_take_) / plan_.workers < plan_.depth;
}

void Prefetcher::work() {
  has_fellow_workers = plan_.workers > 1;
  use_one_core_on_this_thread();
  const OwnGenerator of_the_run(generator_);
  int64_t index = 0;
  before_each_draw([&] { wait_for_turn(index); });
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return stopping_ || may_start_next(); });
    if (stopping_ || next_to_start_ == plan_.end) return;
    index = next_to_start_++;
    lock.unlock();
    std::variant<Batch, std::exception_ptr> result;
    try {
      result = load_(index);
    } catch (...) {
      result = std::current_exception();
    }
    lock.lock();
    ready_[index] = std::move(result);
    has_loaded_ = true;
    changed_.notify_all();
  }
}

Batch Prefetcher::take() {
  std::unique_lock lock(mutex_);
  is_awaited_ = true;
  if (draws_ || !has_loaded_) changed_.notify_all();
  changed_.wait(lock, [&] { return ready_.contains(next_to_take_); });
  is_awaited_ = false;
  auto result = std::move(ready_.extract(next_to_take_++).mapped());
  changed_.notify_all();
  if (const auto* failure = std::get_if<std::exception_ptr>(&result))
    std::rethrow_exception(*failure);
  return std::get<Batch>(std::move(result));
}

}  // namespace fulmen::detail
