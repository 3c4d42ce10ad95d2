#pragma once

#include <fulmen/trainer/logging/metric_log.h>

namespace fulmen::detail {

/// Where the ranks meet, between hooks: they pool their logged values, their requests to stop and
/// their signals. `moment` names the place, so that ranks which are out of step notice.
class Boundary {
 public:
  Boundary(Group& group, MetricLog& log, Backlog& backlog, bool handles_signals)
      : group_(group), log_(log), backlog_(backlog), handles_signals_(handles_signals) {}

  void meet(std::string_view moment);
  /// That, and then it waits for the device, so that the metrics and the logs are up to date.
  void flush(std::string_view moment) {
    meet(moment);
    backlog_.flush();
  }

  // In a job, these two count from the next meeting on, and then on every rank.
  void request_stop() { (group_.is_job() ? wants_to_stop_ : stop_requested_) = true; }
  bool stop_requested() const { return stop_requested_; }
  /// The signal that is to end the fit, or 0.
  int signal() const { return group_.is_job() ? agreed_signal_ : own_signal(); }

 private:
  int own_signal() const;

  Group& group_;
  MetricLog& log_;
  Backlog& backlog_;
  bool handles_signals_;
  bool wants_to_stop_ = false;
  bool stop_requested_ = false;
  int agreed_signal_ = 0;
};

}  // namespace fulmen::detail
