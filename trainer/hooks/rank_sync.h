#pragma once

#include <fulmen/trainer/logging/metric_log.h>

namespace fulmen::detail {

/// Where the ranks meet, between hooks: they pool their logged values, their float32 layers, their
/// requests to stop and their signals. `moment` names the place, so that ranks which are out of
/// step notice.
class RankSync {
 public:
  RankSync(Group& group, MetricLog& log, Backlog& backlog, Progress& progress,
           PluginConnector& precision, bool handles_signals)
      : group_(group),
        log_(log),
        backlog_(backlog),
        progress_(progress),
        precision_(precision),
        handles_signals_(handles_signals) {}

  Group& group() const { return group_; }

  void meet(std::string_view moment);
  /// That, and then it waits for the device, so that the metrics and the logs are up to date.
  void flush(std::string_view moment) {
    meet(moment);
    backlog_.flush();
  }

  /// Waits for the other ranks and for the device, and pools nothing.
  void wait_for_all(std::string_view moment) {
    group_.exchange(moment);
    backlog_.flush();
  }

  /// In a job, this and a signal count from the next meeting on, and then on every rank.
  void request_stop() { (group_.is_job() ? wants_to_stop_ : progress_.stop_requested) = true; }
  /// The signal that is to end the fit, or 0.
  int signal() const { return group_.is_job() ? agreed_signal_ : own_signal(); }

 private:
  int own_signal() const;
  void tell_cause(size_t rank, const std::string& cause);

  Group& group_;
  MetricLog& log_;
  Backlog& backlog_;
  Progress& progress_;
  PluginConnector& precision_;
  bool handles_signals_;
  bool wants_to_stop_ = false;
  int agreed_signal_ = 0;
  size_t shared_layers_ = 0;
  std::set<std::string> causes_told_;
};

}  // namespace fulmen::detail
