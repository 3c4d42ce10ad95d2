#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer_state.h>
#include <fulmen/trainer/manual_module.h>
#include <fulmen/trainer/optimization.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

Optimizers chosen_optimizers(Module& module, const RunOptions& run, const Stepper& stepper) {
  // An optimizer that makes its state at once, as Adagrad does, must make it for the masters.
  const Float32View masters(stepper.masters(), module.parameters());
  return run.optimizer ? Optimizers(run.optimizer(module.parameter_groups()))
                       : module.configure_optimizers();
}

}  // namespace

Optimization::Optimization(Module& module, const RunOptions& run, Stepper& stepper,
                           const Plan& plan)
    : stepper_(stepper) {
  Optimizers chosen = chosen_optimizers(module, run, stepper);
  std::vector<torch::optim::Optimizer*> optimizers;
  for (OptimizerConfig& config : chosen.configs_) {
    if (!config.optimizer) throw Error("configure_optimizers returned a null optimizer.");
    if (run.lr_scheduler) {
      config.lr_scheduler = run.lr_scheduler;
      config.interval = run.interval;
    }
    const auto same_schedule = [&](const Entry& entry) {
      return entry.config.lr_scheduler == config.lr_scheduler;
    };
    if (config.lr_scheduler && config.lr_scheduler->monitor() &&
        std::ranges::any_of(entries_, same_schedule)) {
      throw OptionError("lr_scheduler",
                        "keeps state, so it cannot serve several optimizers. Give each its own in "
                        "configure_optimizers.");
    }
    optimizers.push_back(config.optimizer.get());
    Entry& entry = entries_.emplace_back(Entry{std::move(config)});
    entry.first_options = archived_options(*optimizers.back());
    entry.planned_count = entry.config.interval == Interval::step ? plan.steps : plan.epochs;
    for (const GroupSettings& group : group_settings(*optimizers.back()))
      entry.base_rates.push_back(group.lr);
    entry.apply_schedule();
  }
  if (optimizers.empty()) throw Error("configure_optimizers returned no optimizer. Add one.");
  const bool manual = dynamic_cast<ManualModule*>(&module) != nullptr;
  stepper_.set_optimizers(optimizers, manual ? Stepper::Mode::manual : Stepper::Mode::automatic);
}

Optimization::~Optimization() { stepper_.clear_optimizers(); }

void Optimization::Entry::apply_schedule() const {
  if (!config.lr_scheduler) return;
  for (size_t group = 0; group < base_rates.size(); ++group) {
    if (std::isnan(base_rates[group]))
      throw Error("a schedule needs the optimizer's options to override get_lr and set_lr.");
    const SchedulePoint point{count, base_rates[group], group, base_rates.size(), planned_count};
    const double rate = config.lr_scheduler->learning_rate(point);
    if (!std::isfinite(rate) || rate < 0) {
      throw Error(fmt::format(
          "the schedule gives the learning rate {} at count {}. Check its options.", rate, count));
    }
    config.optimizer->param_groups()[group].options().set_lr(rate);
    const auto momentum = config.lr_scheduler->momentum(point);
    if (momentum && !set_momentum(*config.optimizer, group, *momentum)) {
      throw OptionError("lr_scheduler.cycle_momentum",
                        "needs a momentum, which this optimizer lacks. Set it to false.");
    }
  }
}

void Optimization::Entry::advance(Interval interval) {
  if (!config.lr_scheduler || interval != config.interval) return;
  observation_due = config.lr_scheduler->monitor().has_value();
  if (observation_due) return;
  ++count;
  apply_schedule();
}

std::string Optimization::Entry::schedule_key() const {
  const LrScheduler& schedule = *config.lr_scheduler;
  return "schedule." + class_name(typeid(schedule));
}

void Optimization::advance_step(size_t optimizer) { entries_[optimizer].advance(Interval::step); }

void Optimization::advance_epoch() {
  for (Entry& entry : entries_) entry.advance(Interval::epoch);
}

void Optimization::observe(Interval interval, const Metrics& metrics, bool may_be_missing) {
  for (Entry& entry : entries_) {
    if (interval != entry.config.interval || !std::exchange(entry.observation_due, false)) continue;
    const std::string monitor = entry.config.lr_scheduler->monitor().value_or("");
    if (may_be_missing && !metrics.contains(monitor)) continue;
    entry.config.lr_scheduler->observe(monitored(metrics, monitor, "The learning-rate schedule"));
    ++entry.count;
    entry.apply_schedule();
  }
}

State Optimization::state_dict() const {
  State all;
  for (size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    State state = save_optimizer(*entry.config.optimizer, stepper_.slot(index).parameters,
                                 entry.first_options);
    for (const NamedParameter& parameter : stepper_.slot(index).parameters) {
      if (parameter.is_outside_model())
        state.set_tensor("weights." + parameter.name, parameter.tensor);
    }
    if (entry.config.lr_scheduler) {
      state.set_integer(entry.count_key(), entry.count);
      state.set_integer("schedule.observation_due", entry.observation_due ? 1 : 0);
      state.set_part(entry.schedule_key(), entry.config.lr_scheduler->state_dict());
    }
    all.set_part(std::to_string(index), state);
  }
  return all;
}

void Optimization::resume(const State& state, int64_t epochs) {
  // An optimizer's state takes the type in which its parameters are stepped.
  const Float32View masters(stepper_.masters(), tensors_of(stepper_.parameters()));
  for (size_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    const State saved = state.part(std::to_string(index));
    if (saved.empty()) {
      warn(fmt::format("the checkpoint has no optimizer {}, so that one starts afresh.", index));
      continue;
    }
    load_optimizer(*entry.config.optimizer, stepper_.slot(index).parameters, saved,
                   entry.first_options);
    for (const NamedParameter& parameter : stepper_.slot(index).parameters) {
      if (parameter.is_outside_model())
        parameter.tensor.detach().copy_(saved.tensor("weights." + parameter.name));
    }
    if (!entry.config.lr_scheduler) continue;
    LrScheduler& schedule = *entry.config.lr_scheduler;
    // A schedule that is new, or has another interval, stands where it would have come to by now.
    entry.count =
        entry.config.interval == Interval::step ? stepper_.slot(index).applied_steps : epochs;
    if (saved.contains(entry.count_key())) {
      entry.count = saved.integer(entry.count_key());
      entry.observation_due = saved.integer("schedule.observation_due") != 0 && schedule.monitor();
    }
    if (const State own = saved.part(entry.schedule_key()); !own.empty())
      schedule.load_state_dict(own);
    entry.apply_schedule();
  }
}

}  // namespace fulmen::detail
