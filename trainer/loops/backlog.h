#pragma once

#include <fulmen/core/profiler.h>

#include <deque>
#include <functional>

namespace fulmen::detail {

/// Work that needs values from the device. Where the host runs ahead of the device, it is put off
/// until the device has something else to do; anywhere else it is done at once.
class Backlog {
 public:
  explicit Backlog(bool runs_ahead) : runs_ahead_(runs_ahead) {}

  bool runs_ahead() const { return runs_ahead_; }

  void add(auto&& work) {
    if (runs_ahead_) {
      waiting_.emplace_back(std::forward<decltype(work)>(work));
    } else {
      work();
    }
  }

  /// Does it all, in order, though the device may run dry meanwhile.
  void flush() { work_off("waiting for the device"); }
  /// The same, once the device has been given newer work.
  void flush_behind() { work_off("reading from the device"); }

  /// For a loop that is left by an exception: the work refers to its variables.
  void flush_or_drop() noexcept {
    try {
      flush();
    } catch (...) {
      waiting_.clear();
    }
  }

 private:
  void work_off(std::string_view span_name) {
    if (waiting_.empty()) return;
    const Span span(span_name);
    while (!waiting_.empty()) {
      const std::function<void()> work = std::move(waiting_.front());
      waiting_.pop_front();
      work();
    }
  }

  bool runs_ahead_;
  std::deque<std::function<void()>> waiting_;
};

}  // namespace fulmen::detail
