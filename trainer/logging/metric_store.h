#pragma once

#include <fulmen/core/state.h>
#include <fulmen/trainer/metrics.h>

namespace fulmen::detail {

/// The latest value of each metric, and when it was measured.
class MetricStore : public Stateful {
 public:
  /// The training batches that have begun.
  int64_t batches() const { return batches_; }
  void set_batches(int64_t batches) { batches_ = batches; }

  /// A value from a device may arrive once the next batch has begun, so it brings its own count.
  void set(const std::string& name, double value, int64_t batches);

  const Metrics& latest() const { return latest_; }
  std::optional<Measurement> find(const std::string& name) const;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  int64_t batches_ = 0;
  Metrics latest_;
  std::map<std::string, int64_t> measured_at_;
};

State to_state(const Metrics& metrics);
Metrics to_metrics(const State& state);

}  // namespace fulmen::detail
