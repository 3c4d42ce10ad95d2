#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <fulmen/core/random.h>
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

bool draws_globally(const at::RecordFunction& call) {
  const std::optional<c10::OperatorName> name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findOp(*name) : std::nullopt;
  if (!op || !op->hasTag(at::Tag::nondeterministic_seeded)) return false;
  return std::ranges::none_of(call.inputs(), [](const c10::IValue& input) {
    return input.isGenerator() && input.toGenerator() != at::detail::getDefaultCPUGenerator();
  });
}

void before_each_draw_on_this_thread(std::function<void()> action) {
  // LibTorch's observers are plain functions.
  thread_local std::function<void()> own_action;
  own_action = std::move(action);
  const auto observe = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    if (draws_globally(call)) own_action();
    return nullptr;
  };
  at::addThreadLocalCallback(
      at::RecordFunctionCallback(observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

}  // namespace

Prefetcher::Prefetcher(std::function<Batch(int64_t)> load, int64_t begin, int64_t end,
                       int64_t depth)
    : thread_(&Prefetcher::work, this, std::move(load), begin, end, depth) {}

Prefetcher::~Prefetcher() {
  // A load that was held up now runs to its end, and its draws must not count.
  const State random = random_state(c10::kCPU);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
  if (draws_) restore_random_state(random, c10::kCPU);
}

void Prefetcher::wait_for_turn() {
  std::unique_lock lock(mutex_);
  draws_ = true;
  changed_.wait(lock, [&] { return stopping_ || (is_awaited_ && ready_.empty()); });
}

void Prefetcher::work(const std::function<Batch(int64_t)>& load, int64_t begin, int64_t end,
                      int64_t depth) {
  try {
    use_one_core_on_this_thread();
    before_each_draw_on_this_thread([this] { wait_for_turn(); });
    for (int64_t index = begin; index < end; ++index) {
      Batch batch = load(index);
      std::unique_lock lock(mutex_);
      ready_.push_back(std::move(batch));
      changed_.notify_all();
      // One that has drawn may also seed the generator, which no observer sees.
      changed_.wait(lock, [&] {
        return stopping_ || (draws_ ? is_awaited_ && ready_.empty() : std::ssize(ready_) < depth);
      });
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
  is_awaited_ = true;
  if (draws_) changed_.notify_all();
  changed_.wait(lock, [&] { return !ready_.empty() || failure_; });
  is_awaited_ = false;
  if (ready_.empty()) std::rethrow_exception(failure_);
  Batch batch = std::move(ready_.front());
  ready_.pop_front();
  changed_.notify_all();
  return batch;
}

}  // namespace fulmen::detail
