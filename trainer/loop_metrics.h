#pragma once

#include <fulmen/core/state.h>
#include <fulmen/trainer/metrics.h>

#include <utility>

namespace fulmen::detail {

/// What one loop has logged: the values of its present step, and the sums of its present epoch.
class LoopMetrics : public Stateful {
 public:
  /// Says that a batch of this many samples is running, or that none is.
  void set_batch(std::optional<int64_t> size) { batch_size_ = size; }

  /// Files a value, and updates `latest` with what can be known of it yet.
  void record(const std::string& name, double value, const LogOptions& options, bool in_training,
              Metrics& latest);

  Metrics take_step_row() { return std::exchange(step_row_, {}); }
  /// Puts the epoch's values in `latest`, and returns those that are for the loggers.
  Metrics publish_epoch(Metrics& latest) const;
  void reset_epoch() { sums_.clear(); }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  struct Sum {
    double value = 0;
    double weight = 0;
    Reduce reduce = Reduce::mean;
    bool for_logger = true;
    bool also_per_step = false;

    void add(double next, double next_weight);
    double result() const { return reduce == Reduce::mean ? value / weight : value; }
  };

  std::optional<int64_t> batch_size_;
  Metrics step_row_;
  std::map<std::string, Sum> sums_;
};

State to_state(const Metrics& metrics);
Metrics to_metrics(const State& state);

}  // namespace fulmen::detail
