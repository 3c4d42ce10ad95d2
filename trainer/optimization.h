#pragma once

#include <fulmen/plugins/stepper.h>
#include <fulmen/trainer/trainer.h>

namespace fulmen::detail {

/// A fit's optimizer, attached to the stepper for as long as this lives, and its schedule.
class Optimization : public Stateful {
 public:
  /// Where the fit is planned to end, if it has a limit.
  struct Plan {
    std::optional<int64_t> epochs;
    std::optional<int64_t> steps;
  };

  Optimization(Module& module, const RunOptions& run, Stepper& stepper, const Plan& plan);
  Optimization(const Optimization&) = delete;
  Optimization& operator=(const Optimization&) = delete;
  ~Optimization() override;

  std::string name() const;
  std::vector<GroupSettings> settings() const;

  /// Advances a schedule of this interval. One that watches a metric waits for `observe`.
  void advance(Interval interval);
  /// With `may_be_missing`, a metric that is not there yet is no error.
  void observe(Interval interval, const Metrics& metrics, bool may_be_missing);

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  void apply_schedule();

  Optimizers chosen_;
  Stepper& stepper_;
  std::vector<double> base_rates_;
  std::optional<int64_t> planned_count_;
  int64_t count_ = 0;
  bool observation_due_ = false;
};

}  // namespace fulmen::detail
