#pragma once

#include <fulmen/backend/device/transfer.h>
#include <fulmen/distributed/group.h>
#include <fulmen/distributed/message.h>
#include <fulmen/trainer/logging/loop_metrics.h>

namespace fulmen::detail {

/// What all ranks have logged since they last met, on its way to the host.
class SharedLogs {
 public:
  /// One entry for each call of `log`, reduced over the ranks that made it. It waits for the
  /// device.
  std::vector<LogEntry> reduced() const;

 private:
  friend class PendingLogs;
  struct Logged {
    LogEntry entry;
    /// Its place among the rank's values on the device, if it is there.
    std::optional<size_t> place;
  };

  std::vector<std::vector<Logged>> by_rank_;
  Readback values_;
};

/// Logged values that cannot be filed yet: they are still on the device, or they are one rank's.
class PendingLogs {
 public:
  bool empty() const { return logged_.empty(); }
  /// With a `tensor`, that holds the value.
  void add(LogEntry entry, const at::Tensor& tensor);
  /// This rank's own values. It waits for the device.
  std::vector<LogEntry> own() const;

  std::string to_message() const;
  /// Takes every rank's message, and starts afresh. All ranks must call it.
  SharedLogs share(const std::vector<std::string>& messages, Group& group, c10::Device device);

 private:
  std::vector<SharedLogs::Logged> logged_;
  std::vector<at::Tensor> tensors_;
};

}  // namespace fulmen::detail
