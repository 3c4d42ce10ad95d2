#pragma once

#include <fulmen/trainer/metrics.h>

#include <filesystem>

namespace fulmen {

/// Receives rows of metrics.
class Logger {
 public:
  virtual ~Logger() = default;

  /// Called once for each run folder, before its first row.
  virtual void open(const std::filesystem::path& /*run_dir*/) {}
  /// `metrics` always holds "epoch".
  virtual void log_metrics(const Metrics& metrics, int64_t step) = 0;
  /// Called at the end of each Trainer call, also of one that failed.
  virtual void flush() {}
};

}  // namespace fulmen
