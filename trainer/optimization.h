#pragma once

#include <fulmen/plugins/stepper.h>
#include <fulmen/trainer/trainer.h>

namespace fulmen::detail {

/// A fit's optimizers, which the stepper has for as long as this lives, and their schedules.
class Optimization {
 public:
  /// Where the fit is planned to end, if it has a limit.
  struct Plan {
    std::optional<int64_t> epochs;
    std::optional<int64_t> steps;
  };

  Optimization(Module& module, const RunOptions& run, Stepper& stepper, const Plan& plan);
  Optimization(const Optimization&) = delete;
  Optimization& operator=(const Optimization&) = delete;
  ~Optimization();

  size_t size() const { return entries_.size(); }
  std::optional<double> gradient_clip_val(size_t optimizer) const {
    return entries_[optimizer].config.gradient_clip_val;
  }

  // A schedule that watches a metric advances only at the next `observe`.
  void advance_step(size_t optimizer);
  void advance_epoch();
  /// With `may_be_missing`, a metric that is not there yet is no error.
  void observe(Interval interval, const Metrics& metrics, bool may_be_missing);

  State state_dict() const;
  /// After the stepper has resumed. `epochs` are those whose batches are all done.
  void resume(const State& state, int64_t epochs);

 private:
  struct Entry {
    void advance(Interval interval);
    void apply_schedule() const;
    std::string schedule_key() const;
    std::string count_key() const {
      return config.interval == Interval::step ? "schedule.steps" : "schedule.epochs";
    }

    OptimizerConfig config;
    State first_options;
    std::vector<double> base_rates;
    std::optional<int64_t> planned_count;
    int64_t count = 0;
    bool observation_due = false;
  };

  std::vector<Entry> entries_;
  Stepper& stepper_;
};

}  // namespace fulmen::detail
