#pragma once

#include <fulmen/core/assignment.h>
#include <fulmen/core/profiler.h>

#include <deque>
#include <functional>

namespace fulmen::detail {

/// Work that needs values from a GPU. It is put off until the GPU has something else to do; on a
/// CPU it is done at once.
class Backlog {
 public:
  explicit Backlog(bool runs_ahead) : runs_ahead_(runs_ahead) {}

  /// That of the run on this thread, if there is one.
  inline static thread_local Backlog* current = nullptr;
  /// Set while this thread runs what a hook has passed to `Context::later`, also on a CPU.
  inline static thread_local bool in_users_work = false;

  using Work = std::function<void()>;
  /// Whatever is put off goes through this first, which can bind it to the present moment.
  void set_binder(std::function<Work(Work)> bind) { bind_ = std::move(bind); }

  bool runs_ahead() const { return runs_ahead_; }

  /// Whether the caller is such work.
  bool is_working() const { return is_working_; }

  void add(auto&& work) {
    if (runs_ahead_ && !is_working_) {
      waiting_.push_back(bind_(std::forward<decltype(work)>(work)));
      ++added_;
    } else {
      work();
    }
  }
  /// Counts the work that has been put off.
  size_t added() const { return added_; }

  /// Does it all, in order, though the GPU may run dry meanwhile. Work that calls this has all
  /// earlier work behind it already, so nothing happens.
  void flush() { work_off("waiting for the device", added_); }
  /// The same for the first `count` that were added, once the GPU has been given newer work.
  void flush_behind(size_t count) { work_off("reading from the device", count); }

  /// For a loop that is left by an exception: the work refers to its variables.
  void flush_or_drop() noexcept {
    try {
      flush();
    } catch (...) {
      waiting_.clear();
    }
  }

  /// Calls `frame(code)`, and later passes whatever `code` puts off through `frame` too. So an
  /// error is explained alike, whether it comes now or then.
  static void within(const auto& frame, const auto& code) {
    const size_t before = current != nullptr ? current->added_ : 0;
    frame(code);
    if (current == nullptr) return;
    std::deque<Work>& waiting = current->waiting_;
    const size_t count = std::min(current->added_ - before, waiting.size());
    for (auto work = waiting.end() - static_cast<ptrdiff_t>(count); work != waiting.end(); ++work)
      *work = [frame, inner = std::move(*work)] { frame(inner); };
  }

 private:
  void work_off(std::string_view span_name, size_t count) {
    if (waiting_.empty() || is_working_) return;
    const Span span(span_name);
    const Assignment working(is_working_, true);
    while (waiting_.size() > added_ - count) {
      const Work work = std::move(waiting_.front());
      waiting_.pop_front();
      work();
    }
  }

  bool runs_ahead_;
  std::function<Work(Work)> bind_ = [](Work work) { return work; };
  bool is_working_ = false;
  size_t added_ = 0;
  std::deque<Work> waiting_;
};

}  // namespace fulmen::detail
