#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/loops/schedule_interval.h>

namespace fulmen::detail {
namespace {

[[noreturn]] void ask_for_interval(const LrScheduler& schedule, const std::string& doubt) {
  throw OptionError("lr_scheduler.interval",
                    fmt::format("is needed: {} {}. Set it to step if the schedule's lengths count "
                                "steps, or to epoch if they count epochs.",
                                class_name(typeid(schedule)), doubt));
}

// `epochs` is 0 if it is not known that any epoch ends.
void check_default_interval(const LrScheduler& schedule, int64_t epochs, int64_t steps) {
  if (schedule.default_interval() == Interval::step) {
    const std::optional<int64_t> length = schedule.length();
    if (!length || steps <= *length || (steps <= 2 * *length && epochs != *length)) return;
    ask_for_interval(schedule,
                     fmt::format("would end after {} of the run's {} steps", *length, steps));
  }
  const int64_t needed = schedule.shortest_run(Interval::epoch);
  // A schedule that acts after one epoch suits epochs, and so does one that waits for a metric.
  if (needed <= 2 || schedule.monitor() || epochs >= needed || steps < needed) return;
  ask_for_interval(
      schedule, fmt::format("needs at least {} epochs, but the run has {} steps{}", needed, steps,
                            epochs > 0 ? fmt::format(" in {} epoch(s)", epochs) : ""));
}

}  // namespace

Interval schedule_interval(const OptimizerConfig& config, const TrainerOptions& options,
                           std::optional<int64_t> planned_epochs,
                           std::optional<int64_t> planned_steps) {
  if (!config.lr_scheduler) return Interval::epoch;
  const LrScheduler& schedule = *config.lr_scheduler;
  const Interval interval = config.interval.value_or(schedule.default_interval());
  if (options.fast_dev_run > 0) return interval;
  if (!config.interval && planned_steps) {
    // A trial that max_steps cuts short has the schedule of the whole run.
    check_default_interval(schedule,
                           std::max(planned_epochs.value_or(0), options.max_epochs.value_or(0)),
                           *planned_steps);
  }
  const bool by_epoch = interval == Interval::epoch;
  const int64_t planned = (by_epoch ? planned_epochs : planned_steps).value_or(0);
  if (const int64_t needed = schedule.shortest_run(interval); planned > 0 && planned < needed) {
    warn(fmt::format(
        "{} advances once per {}, and needs at least {} of them, but the run has {}. {}",
        class_name(typeid(schedule)), by_epoch ? "epoch" : "step", needed, planned,
        by_epoch ? "To count in steps, set the schedule's interval to step."
                 : "Shorten the schedule, or train for longer."));
  }
  return interval;
}

}  // namespace fulmen::detail
