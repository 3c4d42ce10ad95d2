#pragma once

#include <fulmen/trainer/logging/metric_log.h>

namespace fulmen::detail {

/// Writes the row of a training step: what was logged in its batches, and the trainer's columns.
class StepLog {
 public:
  StepLog(MetricLog& log, Backlog& backlog, int64_t every_n_steps)
      : log_(log), backlog_(backlog), every_n_steps_(every_n_steps) {}

  /// Each optimizer's rate in this step, from before its schedule moves on.
  void note_rates(std::vector<double> rates) { rates_ = std::move(rates); }
  void note_outcomes(const std::vector<StepOutcome>& outcomes);
  /// After `global_step` steps. The row is dropped unless it is due, or `is_last`.
  void write_row(int64_t global_step, bool is_last);

 private:
  MetricLog& log_;
  Backlog& backlog_;
  int64_t every_n_steps_;
  std::vector<double> rates_;
  Metrics columns_;
};

}  // namespace fulmen::detail
