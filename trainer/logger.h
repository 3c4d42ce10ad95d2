#pragma once

#include <fulmen/trainer/metrics.h>

#include <filesystem>

namespace at {
class Tensor;
}

namespace fulmen {

enum class Stage : uint8_t;

/// Receives rows of metrics.
class Logger {
 public:
  virtual ~Logger() = default;

  /// Whether it writes the run folder's `metrics.csv`, in place of the logger that every run has.
  virtual bool replaces_default() const { return false; }
  /// Called at the start of each Trainer call.
  virtual void setup(Stage /*stage*/) {}
  /// Called once for each run folder, before its first row.
  virtual void open(const std::filesystem::path& /*run_dir*/) {}
  /// `metrics` always holds "epoch".
  virtual void log_metrics(const Metrics& metrics, int64_t step) = 0;
  /// Called after `open`, with every option of the run by its dotted name.
  virtual void log_hyperparams(const std::map<std::string, std::string>& /*options*/) {}
  /// `values` may be on any device.
  virtual void log_histogram(const std::string& name, const at::Tensor& values, int64_t step);
  /// Called at the end of each Trainer call, also of one that failed.
  virtual void flush() {}
};

}  // namespace fulmen
