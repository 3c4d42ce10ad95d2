#pragma once

#include <fulmen/backend/device/transfer.h>
#include <fulmen/core/error.h>

#include <functional>
#include <mutex>

namespace fulmen::detail {

/// Checks whose result is a tensor. A GPU's are read with the step's outcome, which costs no
/// further wait and still comes before any checkpoint.
class DeviceChecks {
 public:
  /// Ends the run if the flag is set; on a CPU, at once.
  void fail_if(const at::Tensor& flag, std::function<std::string()> message) {
    if (flag.is_cpu()) {
      if (flag.item<bool>()) throw Error(message());
      return;
    }
    const std::scoped_lock lock(mutex_);
    open_.push_back({Readback(flag.to(at::kDouble).reshape({1})), std::move(message)});
  }

  void end_window() { ended_ = std::exchange(open_, {}); }
  /// Those of the window that has ended. The next may be under way.
  void read() {
    for (const Check& check : std::exchange(ended_, {})) {
      if (check.flag.values().front() != 0) throw Error(check.message());
    }
  }

 private:
  struct Check {
    Readback flag;
    std::function<std::string()> message;
  };

  std::mutex mutex_;
  std::vector<Check> open_;
  std::vector<Check> ended_;
};

}  // namespace fulmen::detail
