#pragma once

#include <chrono>
#include <mutex>
#include <string>

namespace fulmen::detail {

/// Shows how far a job such as reading a file has come, once it has taken two seconds.
class ProgressNote {
 public:
  ProgressNote(std::string activity, size_t total);
  ProgressNote(const ProgressNote&) = delete;
  ProgressNote& operator=(const ProgressNote&) = delete;
  ~ProgressNote();

  /// Any thread may call it.
  void advance(size_t amount);

 private:
  using Clock = std::chrono::steady_clock;

  std::string activity_;
  size_t total_;
  size_t done_ = 0;
  std::mutex mutex_;
  Clock::time_point next_ = Clock::now() + std::chrono::seconds(2);
  bool is_on_screen_ = false;
};

}  // namespace fulmen::detail
