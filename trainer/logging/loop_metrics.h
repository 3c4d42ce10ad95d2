#pragma once

#include <fulmen/trainer/logging/epoch_metrics.h>
#include <fulmen/trainer/logging/metric_store.h>

#include <utility>

namespace fulmen::detail {

/// One call of `log`, with its options resolved.
struct LogEntry {
  /// Outside the loops, a value gets a row of its own.
  static LogEntry for_own_row(const std::string& name, const LogOptions& options);

  std::string name;
  double value = 0;
  double weight = 1;
  Reduce reduce = Reduce::mean;
  bool on_step = false;
  bool on_epoch = false;
  bool in_batch = false;
  bool has_own_row = false;
  bool logger = true;
  bool prog_bar = false;
};

/// Values that are reduced to one, over batches or over ranks.
struct Reduced {
  void add(double next, double next_weight);
  double result() const { return reduce == Reduce::mean ? value / weight : value; }

  double value = 0;
  double weight = 0;
  Reduce reduce = Reduce::mean;
};

/// What one loop has logged: the values of its present step, and the sums of its present epoch.
class LoopMetrics : public Stateful {
 public:
  explicit LoopMetrics(bool is_training = false) : is_training_(is_training) {}

  /// Says which of several loaders the batches are from, or that there is only one.
  void set_loader(std::optional<size_t> index) { loader_ = index; }
  /// Says that a batch of this many samples is running, or that none is.
  void set_batch(std::optional<int64_t> size) { batch_size_ = size; }
  std::optional<int64_t> batch_size() const { return batch_size_; }

  /// All but the value. Throws if the options make no sense here.
  LogEntry entry_for(const std::string& name, const LogOptions& options,
                     std::optional<int64_t> batch_size) const;
  /// Also gives the store what can be known of the metric yet, as measured after `batches`.
  void record(const LogEntry& entry, MetricStore& store, int64_t batches);

  Metrics take_step_row() { return std::exchange(step_row_, {}); }
  /// Puts the epoch's values in the store, and returns those that are for the loggers.
  Metrics publish_epoch(MetricStore& store) const;
  /// Makes these the epoch's values of a Metric, until it is computed again.
  void record(const EpochMetrics::Result& result);
  void reset_epoch() {
    sums_.clear();
    with_state->clear();
  }

  State state_dict() const override;
  void load_state_dict(const State& state) override;

  /// It is saved apart, since that takes all ranks. Copies share it, since it can be large.
  std::shared_ptr<EpochMetrics> with_state = std::make_shared<EpochMetrics>();

 private:
  struct Sum : Reduced {
    bool for_logger = true;
    bool also_per_step = false;
  };

  bool is_training_;
  std::optional<size_t> loader_;
  std::optional<int64_t> batch_size_;
  Metrics step_row_;
  std::map<std::string, Sum> sums_;
};

}  // namespace fulmen::detail
