#pragma once

#include <fulmen/core/schema.h>
#include <fulmen/core/state.h>

namespace fulmen {

/// When a schedule advances: after each epoch, or after each applied step.
enum class Interval : uint8_t { epoch, step };

/// Where one parameter group stands in a schedule.
struct SchedulePoint {
  /// How often the schedule has advanced: epochs, or applied steps.
  int64_t count = 0;
  /// The learning rate that the group was configured with.
  double base_lr = 0;
  size_t group = 0;
  size_t group_count = 1;
  /// The count at which the run is planned to end, if it has a limit.
  std::optional<int64_t> planned_count;
};

/// A learning-rate schedule. It only answers questions, and the trainer applies the answers; so it
/// cannot step an optimizer, or run ahead of a skipped step.
class LrScheduler : public Stateful {
 public:
  virtual double learning_rate(const SchedulePoint& point) const = 0;
  /// Momentum or Adam's first beta, for a schedule that sets it.
  virtual std::optional<double> momentum(const SchedulePoint& /*point*/) const { return {}; }

  /// The interval, unless the user sets one.
  virtual Interval default_interval() const { return Interval::epoch; }
  /// The fewest epochs or steps in which the schedule gets to do its work, such as its first decay
  /// or its warm-up. If only the run's steps are enough, the user is asked for the interval.
  virtual int64_t shortest_run(Interval /*interval*/) const { return 0; }
  /// The count from which it holds its last rate, if its options set one.
  virtual std::optional<int64_t> length() const { return {}; }

  /// The metric that `observe` is to be given at each advance, if any.
  virtual std::optional<std::string> monitor() const { return {}; }
  virtual void observe(double /*metric*/) {}
};

namespace detail {

template <class OptionsType>
class SchedulerWith : public LrScheduler {
 public:
  using Options = OptionsType;
  explicit SchedulerWith(const Options& options = {})
      : options_(checked(options, "lr_scheduler")) {}

 protected:
  const Options& options() const { return options_; }

 private:
  Options options_;
};

/// The options that PyTorch's schedulers have in common.
void describe_common_schedule_options(Schema& schema);

/// An option that holds one value for all groups, or one for each.
double value_for_group(const std::vector<double>& values, const SchedulePoint& point,
                       const std::string& option);

}  // namespace detail
}  // namespace fulmen
