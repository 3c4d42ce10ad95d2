#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/trainer/optimization.h>

#include <cmath>

namespace fulmen::detail {

Optimization::Optimization(Module& module, const RunOptions& run, Stepper& stepper,
                           const Plan& plan)
    : chosen_(run.optimizer ? Optimizers(run.optimizer(module.parameter_groups()))
                            : module.configure_optimizers()),
      stepper_(stepper) {
  if (!chosen_.optimizer_) throw Error("configure_optimizers returned a null optimizer.");
  if (run.lr_scheduler) {
    chosen_.lr_scheduler_ = run.lr_scheduler;
    chosen_.interval_ = run.interval;
  }
  planned_count_ = chosen_.interval_ == Interval::step ? plan.steps : plan.epochs;
  for (const GroupSettings& group : settings()) base_rates_.push_back(group.lr);
  apply_schedule();
  stepper_.attach(&module, *chosen_.optimizer_);
}

Optimization::~Optimization() { stepper_.detach(); }

std::string Optimization::name() const {
  const torch::optim::Optimizer& optimizer = *chosen_.optimizer_;
  return class_name(typeid(optimizer));
}

std::vector<GroupSettings> Optimization::settings() const {
  return group_settings(*chosen_.optimizer_);
}

void Optimization::apply_schedule() {
  if (!chosen_.lr_scheduler_) return;
  for (size_t group = 0; group < base_rates_.size(); ++group) {
    if (std::isnan(base_rates_[group])) {
      throw Error(
          fmt::format("a schedule needs the options of {} to override get_lr and set_lr.", name()));
    }
    const SchedulePoint point{count_, base_rates_[group], group, base_rates_.size(),
                              planned_count_};
    const double rate = chosen_.lr_scheduler_->learning_rate(point);
    if (!std::isfinite(rate) || rate < 0) {
      throw Error(fmt::format(
          "the schedule gives the learning rate {} at count {}. Check its options.", rate, count_));
    }
    chosen_.optimizer_->param_groups()[group].options().set_lr(rate);
    const auto momentum = chosen_.lr_scheduler_->momentum(point);
    if (momentum && !set_momentum(*chosen_.optimizer_, group, *momentum)) {
      throw OptionError("lr_scheduler.cycle_momentum",
                        fmt::format("needs a momentum, which {} lacks. Set it to false.", name()));
    }
  }
}

void Optimization::advance(Interval interval) {
  if (!chosen_.lr_scheduler_ || interval != chosen_.interval_) return;
  observation_due_ = chosen_.lr_scheduler_->monitor().has_value();
  if (observation_due_) return;
  ++count_;
  apply_schedule();
}

void Optimization::observe(Interval interval, const Metrics& metrics, bool may_be_missing) {
  if (!observation_due_ || interval != chosen_.interval_) return;
  observation_due_ = false;
  const std::string monitor = chosen_.lr_scheduler_->monitor().value_or("");
  if (may_be_missing && !metrics.contains(monitor)) return;
  chosen_.lr_scheduler_->observe(monitored(metrics, monitor, "The learning-rate schedule"));
  ++count_;
  apply_schedule();
}

State Optimization::state_dict() const {
  State state = save_optimizer(*chosen_.optimizer_, stepper_.parameters());
  if (!chosen_.lr_scheduler_) return state;
  const LrScheduler& schedule = *chosen_.lr_scheduler_;
  state.set_integer("schedule.count", count_);
  state.set_integer("schedule.observation_due", observation_due_ ? 1 : 0);
  state.set_part("schedule." + class_name(typeid(schedule)), schedule.state_dict());
  return state;
}

void Optimization::load_state_dict(const State& state) {
  load_optimizer(*chosen_.optimizer_, stepper_.parameters(), state);
  if (!chosen_.lr_scheduler_ || !state.contains("schedule.count")) return;
  LrScheduler& schedule = *chosen_.lr_scheduler_;
  count_ = state.integer("schedule.count");
  observation_due_ = state.integer("schedule.observation_due") != 0 && schedule.monitor();
  if (const State own = state.part("schedule." + class_name(typeid(schedule))); !own.empty()) {
    schedule.load_state_dict(own);
  }
  apply_schedule();
}

}  // namespace fulmen::detail
