#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <map>
#include <mutex>

namespace fulmen::simulated {

/// The order of the GPU's work, and the host's waits for it. Kernels run at once, but the host sees
/// a copy that does not block only after it has waited.
class Timeline {
 public:
  static Timeline& instance();

  void queue_kernel();
  /// `host` is pinned, and holds the values. After a download it holds garbage until they arrive.
  void queue_copy(const at::Tensor& host, bool is_download);
  int64_t record_event();

  /// The host waits until the GPU has nothing left to do.
  void wait_for_all(std::string_view cause);
  /// This counts as a wait unless a backward pass is queued behind the event, or in an evaluation
  /// any kernel.
  void wait_for_event(int64_t event);
  /// Work up to the event ends, and the host has not waited.
  void complete(int64_t event);

  /// Says which stage or hook of fulmen's is running.
  void enter(std::string_view span);
  void leave();

  struct Waits {
    int64_t total = 0;
    std::map<std::string, int64_t> by_place;
    /// How many times there were so many between one backward pass and the next.
    std::map<int64_t, int64_t> steps_by_count;
  };
  Waits waits() const;
  int64_t wait_count() const;

 private:
  struct Copy {
    int64_t place;
    at::Tensor host;
    std::string bytes;
    bool is_download;
  };

  void count_wait(std::string_view cause);

  mutable std::recursive_mutex mutex_;
  std::deque<Copy> copies_;
  // Places in the queue.
  int64_t last_ = 0;
  int64_t last_kernel_ = 0;
  int64_t last_of_backward_ = 0;
  int64_t completed_ = 0;

  std::vector<std::string_view> spans_;
  bool is_evaluating_ = false;
  Waits waits_;
  std::optional<int64_t> total_at_backward_;
};

}  // namespace fulmen::simulated
