#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer_state.h>
#include <fulmen/trainer/checkpoint/checkpoint_loader.h>
#include <fulmen/trainer/manual_module.h>
#include <fulmen/trainer/optimization.h>
#include <fulmen/trainer/run.h>
#include <fulmen/trainer/schedule_interval.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace fulmen::detail {
namespace {

Optimizers chosen_optimizers(Run& run) {
  // An optimizer that makes its state at once, as Adagrad does, must make it for the masters.
  const Float32View masters(run.step.model.masters(), run.module.parameters());
  const auto& build = run.run_options.optimizer;
  Optimizers chosen;
  run.hooks.invoke(run.module, "configure_optimizers", [&] {
    const auto& groups = run.run_options.parameter_groups;
    chosen = build ? Optimizers(build(groups ? groups(run.module) : run.module.parameter_groups()))
                   : run.module.configure_optimizers();
  });
  return chosen;
}

}  // namespace

Optimization::Optimization(Run& run, std::optional<int64_t> planned_epochs,
                           std::optional<int64_t> planned_steps)
    : run_(run), step_(run.step) {
  Optimizers chosen = chosen_optimizers(run);
  std::vector<torch::optim::Optimizer*> optimizers;
  for (OptimizerConfig& config : chosen.configs_) {
    if (!config.optimizer) throw Error("configure_optimizers returned a null optimizer.");
    if (run.run_options.lr_scheduler) {
      config.lr_scheduler = run.run_options.lr_scheduler;
      config.interval = run.run_options.interval;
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
    config.interval = schedule_interval(config, run.options, planned_epochs, planned_steps);
    optimizers.push_back(config.optimizer.get());
    Entry& entry = entries_.emplace_back(Entry{std::move(config)});
    entry.planned_count = entry.config.interval == Interval::step ? planned_steps : planned_epochs;
    for (const GroupSettings& group : detail::group_settings(*optimizers.back())) {
      entry.groups.push_back({entry.base_rates.size()});
      entry.base_rates.push_back(group.lr);
    }
  }
  if (optimizers.empty()) throw Error("configure_optimizers returned no optimizer. Add one.");
  for (const NamedGroup& named : run.context.named_groups()) set_apart(named);
  for (Entry& entry : entries_) {
    entry.first_options = archived_options(*entry.config.optimizer);
    entry.apply_schedule();
  }
  const bool manual = dynamic_cast<ManualModule*>(&run.module) != nullptr;
  step_.set_optimizers(optimizers, manual ? Step::Mode::manual : Step::Mode::automatic,
                       run.options.update_kernels == "cuda" ? Kernels::cuda : Kernels::aten);
}

Optimization::~Optimization() { step_.clear_optimizers(); }

void Optimization::Entry::add_group(size_t origin, const std::string& name,
                                    std::vector<at::Tensor> parameters) {
  if (parameters.empty()) return;
  if (is_lbfgs(*config.optimizer)) {
    throw InputError(fmt::format(
        "LBFGS takes one parameter group, so '{}' cannot have its own. Use another optimizer.",
        name));
  }
  auto& all = config.optimizer->param_groups();
  auto options = all.at(origin).options().clone();
  all.emplace_back(std::move(parameters), std::move(options));
  groups.push_back({groups[origin].origin, name});
}

void Optimization::set_apart(const NamedGroup& named) {
  std::unordered_map<const void*, bool> is_placed;
  for (const at::Tensor& tensor : named.parameters) is_placed[tensor.unsafeGetTensorImpl()] = false;
  for (Entry& entry : entries_) {
    for (size_t group = 0, count = entry.groups.size(); group < count; ++group) {
      std::vector<at::Tensor> moved;
      std::erase_if(entry.config.optimizer->param_groups()[group].params(),
                    [&](const at::Tensor& tensor) {
                      const auto found = is_placed.find(tensor.unsafeGetTensorImpl());
                      if (found == is_placed.end()) return false;
                      moved.push_back(tensor);
                      return found->second = true;
                    });
      entry.add_group(group, named.name, std::move(moved));
    }
  }
  std::vector<at::Tensor> rest = named.parameters;
  std::erase_if(rest, [&](const at::Tensor& tensor) {
    return std::exchange(is_placed[tensor.unsafeGetTensorImpl()], true);
  });
  entries_.front().add_group(0, named.name, std::move(rest));
}

std::vector<GroupSettings> Optimization::group_settings(size_t optimizer) const {
  const Entry& entry = entries_[optimizer];
  std::vector<GroupSettings> settings = detail::group_settings(*entry.config.optimizer);
  for (size_t group = 0; group < std::min(settings.size(), entry.groups.size()); ++group)
    settings[group].name = entry.groups[group].name;
  return settings;
}

void Optimization::hold_rate(size_t optimizer, size_t group, std::optional<double> rate,
                             std::string holder) {
  Entry& entry = entries_[optimizer];
  RateGroup& own = entry.groups.at(group);
  const double base_rate = entry.base_rates[own.origin];
  if (std::isnan(base_rate))
    throw Error("to have its rate set, an optimizer's options must override get_lr and set_lr.");
  own.held_rate = rate;
  own.holder = std::move(holder);
  entry.config.optimizer->param_groups()[group].options().set_lr(rate.value_or(base_rate));
  entry.apply_schedule();
}

void Optimization::Entry::apply_schedule() const {
  if (!config.lr_scheduler) return;
  for (size_t group = 0; group < groups.size(); ++group) {
    const size_t origin = groups[group].origin;
    if (std::isnan(base_rates[origin]))
      throw Error("a schedule needs the optimizer's options to override get_lr and set_lr.");
    const SchedulePoint point{count, base_rates[origin], origin, base_rates.size(), planned_count};
    const double rate = config.lr_scheduler->learning_rate(point);
    if (!std::isfinite(rate) || rate < 0) {
      throw Error(fmt::format(
          "the schedule gives the learning rate {} at count {}. Check its options.", rate, count));
    }
    config.optimizer->param_groups()[group].options().set_lr(
        groups[group].held_rate.value_or(rate));
    if (const auto momentum = config.lr_scheduler->momentum(point))
      set_momentum(*config.optimizer, group, *momentum);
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
  return "schedule." + config.lr_scheduler->state_key();
}

void Optimization::advance_step(size_t optimizer) { entries_[optimizer].advance(Interval::step); }

void Optimization::advance_epoch() {
  for (Entry& entry : entries_) entry.advance(Interval::epoch);
}

void Optimization::observe(Interval interval, const MetricStore& metrics, bool may_be_missing) {
  for (Entry& entry : entries_) {
    if (interval != entry.config.interval || !std::exchange(entry.observation_due, false)) continue;
    const std::string monitor = entry.config.lr_scheduler->monitor().value_or("");
    const std::optional<Measurement> measured = metrics.find(monitor);
    if (!measured && !may_be_missing)
      monitored_metric(metrics.latest(), monitor, "The learning-rate schedule");
    if (!measured || std::exchange(entry.observed_batches, measured->batches) == measured->batches)
      continue;
    entry.config.lr_scheduler->observe(measured->value);
    ++entry.count;
    entry.apply_schedule();
  }
}

State Optimization::state_dict() const {
  State all;
  for (size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    const auto without_canary = step_.update(index).step_guard.disarmed();
    State state = save_optimizer(*entry.config.optimizer, step_.update(index).parameters,
                                 entry.first_options, step_.strategy.sharding());
    for (const NamedParameter& parameter : step_.update(index).parameters) {
      if (parameter.is_outside_model())
        state.set_tensor("weights." + parameter.name, parameter.tensor);
    }
    if (entry.config.lr_scheduler) {
      state.set_integer(entry.count_key(), entry.count);
      state.set_integer("schedule.observation_due", entry.observation_due ? 1 : 0);
      if (entry.observed_batches >= 0)
        state.set_integer("schedule.observed_batches", entry.observed_batches);
      state.set_part(entry.schedule_key(), entry.config.lr_scheduler->state_dict());
    }
    for (size_t group = 0; group < entry.groups.size(); ++group) {
      const RateGroup& own = entry.groups[group];
      if (!own.held_rate) continue;
      state.set_number(fmt::format("held.{}.lr", group), *own.held_rate);
      state.set_text(fmt::format("held.{}.by", group), own.holder);
    }
    all.set_part(std::to_string(index), state);
  }
  return all;
}

void Optimization::Entry::resume_schedule(const State& saved, int64_t count_so_far) {
  if (!config.lr_scheduler) return;
  LrScheduler& schedule = *config.lr_scheduler;
  // A schedule that is new, or has another interval, stands where it would have come to by now.
  count = count_so_far;
  if (saved.contains(count_key())) {
    count = saved.integer(count_key());
    observation_due = saved.integer("schedule.observation_due") != 0 && schedule.monitor();
  }
  if (saved.contains("schedule.observed_batches"))
    observed_batches = saved.integer("schedule.observed_batches");
  if (const State own = saved.part(schedule_key()); !own.empty()) schedule.load_state_dict(own);
  State others = saved.part("schedule");
  others.erase_part(schedule.state_key());
  for (const char* name : {"steps", "epochs", "observation_due", "observed_batches"})
    others.erase(name);
  warn_of_unclaimed_state(others, "schedule");
  apply_schedule();
}

void Optimization::resume(const State& state, int64_t epochs) {
  const auto holder_is_present = [this](const std::string& key) {
    return std::ranges::any_of(run_.hooks.all_listeners(), [&](const auto& listener) {
      return listener.hooks->state_key() == key;
    });
  };
  for (size_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    const State saved = state.part(std::to_string(index));
    if (saved.empty()) {
      warn(fmt::format("the checkpoint has no optimizer {}, so that one starts afresh.", index));
      continue;
    }
    const auto without_canary = step_.update(index).step_guard.disarmed();
    {
      // An optimizer's state takes the type and the shape in which its parameters are stepped.
      const OwnShards own(step_.strategy.sharding(), step_.update(index).parameters);
      const Float32View masters(step_.model.masters(), own.parameters());
      load_optimizer(*entry.config.optimizer, step_.update(index).parameters, saved,
                     entry.first_options, step_.strategy.sharding());
    }
    for (const NamedParameter& parameter : step_.update(index).parameters) {
      if (parameter.is_outside_model())
        parameter.tensor.detach().copy_(saved.tensor("weights." + parameter.name));
    }
    entry.resume_schedule(saved, entry.config.interval == Interval::step
                                     ? step_.update(index).applied_steps
                                     : epochs);
    for (size_t group = 0; group < entry.groups.size(); ++group) {
      const State held = saved.part(fmt::format("held.{}", group));
      if (!held.empty() && holder_is_present(held.text("by")))
        hold_rate(index, group, held.number("lr"), held.text("by"));
    }
  }
}

}  // namespace fulmen::detail
