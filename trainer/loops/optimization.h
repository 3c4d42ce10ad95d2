#pragma once

#include <fulmen/plugins/step/strategy_connector.h>
#include <fulmen/trainer/hooks/dispatcher.h>
#include <fulmen/trainer/logging/metric_store.h>
#include <fulmen/trainer/loops/fit_plan.h>
#include <fulmen/trainer/run_options.h>

namespace fulmen::detail {

struct NamedGroup {
  std::string name;
  std::vector<at::Tensor> parameters;
};

/// A fit's optimizers, with their clips and schedules. The model has them for as long as this
/// lives.
class Optimization {
 public:
  /// `named_groups` are those that `Context::add_group` was given.
  Optimization(Module& module, const RunOptions& run, const FitPlan& plan,
               const std::vector<NamedGroup>& named_groups, ManagedModel& model,
               StrategyConnector& strategy, Dispatcher& hooks);
  Optimization(const Optimization&) = delete;
  Optimization& operator=(const Optimization&) = delete;
  ~Optimization();

  /// The optimizer's own threshold, or else the trainer's. 0 for no clip.
  double gradient_clip_val(size_t optimizer) const {
    return entries_[optimizer].config.gradient_clip_val.value_or(0);
  }
  /// Whether `configure_gradient_clipping` has to clip. Otherwise each Update does, in its kernel.
  bool module_clips() const { return module_clips_; }
  /// Of each optimizer's first group.
  std::vector<double> rates() const;
  std::vector<GroupSettings> group_settings(size_t optimizer) const;
  /// `holder` is the `state_key` of whoever asks.
  void hold_rate(size_t optimizer, size_t group, std::optional<double> rate, std::string holder);

  // A schedule that watches a metric advances only at the next `observe`.
  void advance_step(size_t optimizer);
  void advance_epoch();
  /// Each measurement counts once. With `may_be_missing`, one that is not there yet is no error.
  void observe(Interval interval, const MetricStore& metrics, bool may_be_missing);

  State state_dict() const;
  /// After the Step has resumed. `epochs` are those whose batches are all done.
  void resume(const State& state, int64_t epochs);

 private:
  struct RateGroup {
    /// The group, of those that the optimizer was built with, whose schedule it follows.
    size_t origin;
    std::string name;
    std::optional<double> held_rate;
    std::string holder;
  };

  struct Entry {
    void add_group(size_t origin, const std::string& name, std::vector<at::Tensor> parameters);
    void resume_schedule(const State& saved, int64_t count_so_far);
    void advance(Interval interval);
    void apply_schedule() const;
    std::string schedule_key() const;
    std::string count_key() const {
      return config.interval == Interval::step ? "schedule.steps" : "schedule.epochs";
    }

    OptimizerConfig config;
    State first_options;
    std::vector<double> base_rates;
    std::vector<RateGroup> groups;
    std::optional<int64_t> planned_count;
    int64_t count = 0;
    bool observation_due = false;
    /// Of the latest Measurement that the schedule was given.
    int64_t observed_batches = -1;
  };

  void add(OptimizerConfig config, const RunOptions& run, const FitPlan& plan);
  void set_apart(const NamedGroup& named);

  std::vector<Entry> entries_;
  ManagedModel& model_;
  StrategyConnector& strategy_;
  Dispatcher& hooks_;
  bool module_clips_ = false;
};

}  // namespace fulmen::detail
