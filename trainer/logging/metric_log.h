#pragma once

#include <fulmen/backend/device/backlog.h>
#include <fulmen/plugins/step/window.h>
#include <fulmen/trainer/logging/pending_logs.h>
#include <fulmen/trainer/logging/run_output.h>
#include <fulmen/trainer/progress.h>

#include <set>

namespace fulmen::detail {

/// Takes logged values to the metrics and the loggers, by way of the other ranks and the device.
class MetricLog {
 public:
  /// Where in the run a value is logged.
  struct Moment {
    LoopMetrics* loop;
    /// Nothing between batches.
    std::optional<int64_t> batch_size;
    /// The step that a row of its own belongs to: the one that is open, or else the last.
    int64_t step;
    /// Training batches that have begun.
    int64_t batches;
  };

  MetricLog(RunOutput& output, Group& group, c10::Device device, Backlog& backlog,
            const Progress& progress, const Window& window);

  /// The present one. For work in the backlog, the one at which it was put off.
  Moment moment() const;
  /// Calls `work` once the values that the ranks have pooled so far are in the store.
  void once_recorded(Backlog::Work work) { backlog_.add(std::move(work)); }

  /// The value is in `tensor`, if that is defined.
  void log(const std::string& name, double value, const at::Tensor& tensor,
           const LogOptions& options);
  void log(const std::string& name, std::shared_ptr<const Metric> metric, const at::Tensor& preds,
           const at::Tensor& target, LogOptions options);
  /// Computes the loop's metrics with state, over its epoch so far. All ranks must call it.
  void compute_epoch(LoopMetrics& of_loop);
  /// That, and then `LoopMetrics::publish_epoch`.
  Metrics publish_epoch(LoopMetrics& of_loop);
  void log_row(Metrics row, int64_t step);
  void log_histogram(const std::string& name, const at::Tensor& values);
  void write_row(Metrics row, int64_t step);

  /// What this rank has logged since the ranks last met, and what to do with every rank's.
  const PendingLogs& pending() const { return pending_; }
  void receive(const std::vector<std::string>& messages);

  /// With `with_pending`, this rank's own values stand in for those that are not yet reduced.
  const Metrics& metrics(bool with_pending);
  bool is_for_progress_bar(const std::string& name) const { return bar_names_.contains(name); }

  MetricStore store;
  /// For the metrics that have a value for each.
  std::vector<std::string> classes;
  /// Where `log` goes. With none, a value gets a row of its own.
  LoopMetrics* loop = nullptr;
  /// False drops everything, and the second what is for the loggers.
  bool takes_logs = true;
  bool writes_rows = true;

 private:
  /// True, with a warning the first time, for a column that the trainer writes.
  bool refuses_name(const std::string& name);
  void record(const LogEntry& entry);

  RunOutput& output_;
  Group& group_;
  c10::Device device_;
  Backlog& backlog_;
  const Progress& progress_;
  const Window& window_;
  /// Set while work runs that a GPU has put off: when it was put off.
  std::optional<Moment> late_;
  PendingLogs pending_;
  std::set<std::string> bar_names_;
  std::set<std::string> refused_names_;
};

}  // namespace fulmen::detail
