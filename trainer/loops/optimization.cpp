#include <fmt/format.h>
#include <fulmen/backend/allocator.h>
#include <fulmen/core/console.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer_state.h>
#include <fulmen/trainer/checkpoint/user_state.h>
#include <fulmen/trainer/loops/optimization.h>
#include <fulmen/trainer/loops/schedule_interval.h>
#include <fulmen/trainer/manual_module.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace fulmen::detail {

Optimization::Optimization(Module& module, const RunOptions& run, const FitPlan& plan,
                           const std::vector<NamedGroup>& named_groups, ManagedModel& model,
                           StrategyConnector& strategy, Dispatcher& hooks)
    : model_(model), strategy_(strategy), hooks_(hooks) {
  Optimizers chosen;
  hooks.invoke(module, "configure_optimizers", [&] {
    // An optimizer that makes its state at once, as Adagrad does, must make it for the masters.
    const Float32View masters(model.masters(), module.parameters());
    if (!run.optimizer) {
      chosen = module.configure_optimizers();
    } else {
      chosen = run.optimizer(run.parameter_groups ? run.parameter_groups(module)
                                                  : module.parameter_groups());
    }
  });
  for (OptimizerConfig& config : chosen.configs_) add(std::move(config), run, plan);
  if (entries_.empty()) throw Error("configure_optimizers returned no optimizer. Add one.");
  for (const NamedGroup& named : named_groups) set_apart(named);
  std::vector<torch::optim::Optimizer*> optimizers;
  for (Entry& entry : entries_) {
    entry.first_options = archived_options(*entry.config.optimizer);
    entry.apply_schedule();
    optimizers.push_back(entry.config.optimizer.get());
  }

  const TrainerOptions& options = plan.options();
  const bool is_manual = dynamic_cast<ManualModule*>(&module) != nullptr;
  model.set_optimizers(
      optimizers, strategy.sharding(),
      {.may_share = is_manual,
       .can_replay = !is_manual,
       .kernels = options.update_kernels == "cuda" ? Kernels::cuda : Kernels::aten});
  const bool by_value = options.gradient_clip_algorithm == "value";
  module_clips_ = has_own_clipping(module) || (!by_value && options.gradient_clip_norm_type != 2);
  if (module_clips_) return;
  for (const auto& update : model.updates())
    update->clip_options = {gradient_clip_val(update->index), by_value};
}

Optimization::~Optimization() {
  strategy_.teardown();
  model_.clear_optimizers();
}

void Optimization::add(OptimizerConfig config, const RunOptions& run, const FitPlan& plan) {
  if (!config.optimizer) throw Error("configure_optimizers returned a null optimizer.");
  if (!config.gradient_clip_val) config.gradient_clip_val = plan.options().gradient_clip_val;
  if (const double threshold = config.gradient_clip_val.value_or(0); !(threshold >= 0)) {
    throw Error(fmt::format("optimizer {} has the gradient_clip_val {}. Make it 0 or more.",
                            entries_.size(), threshold));
  }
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
  config.interval =
      schedule_interval(config, plan.options(), plan.planned_epochs, plan.planned_steps);

  Entry& entry = entries_.emplace_back(Entry{std::move(config)});
  entry.planned_count =
      entry.config.interval == Interval::step ? plan.planned_steps : plan.planned_epochs;
  for (const GroupSettings& group : detail::group_settings(*entry.config.optimizer)) {
    entry.groups.push_back({entry.base_rates.size()});
    entry.base_rates.push_back(group.lr);
  }
}

std::vector<double> Optimization::rates() const {
  std::vector<double> rates;
  rates.reserve(entries_.size());
  for (const Entry& entry : entries_)
    rates.push_back(detail::group_settings(*entry.config.optimizer).front().lr);
  return rates;
}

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
    const auto without_canary = model_.update(index).step_guard.disarmed();
    State state = save_optimizer(*entry.config.optimizer, model_.update(index).parameters,
                                 entry.first_options, strategy_.sharding());
    for (const NamedParameter& parameter : model_.update(index).parameters) {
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
  // A schedule that is new, or has another interval, continues as if it had run from the start.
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
  // The checkpoint's pages need the room that the float32 copies have left.
  release_free_memory();
  const auto holder_is_present = [this](const std::string& key) {
    return std::ranges::any_of(hooks_.all_listeners(), [&](const auto& listener) {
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
    const auto without_canary = model_.update(index).step_guard.disarmed();
    {
      // An optimizer's state takes the type and the shape in which its parameters are stepped.
      const OwnShards own(strategy_.sharding(), model_.update(index).parameters);
      const Float32View masters(model_.masters(), own.parameters());
      load_optimizer(*entry.config.optimizer, model_.update(index).parameters, saved,
                     entry.first_options, strategy_.sharding());
    }
    for (const NamedParameter& parameter : model_.update(index).parameters) {
      if (parameter.is_outside_model())
        parameter.tensor.detach().copy_(saved.tensor("weights." + parameter.name));
    }
    entry.resume_schedule(saved, entry.config.interval == Interval::step
                                     ? model_.update(index).applied_steps
                                     : epochs);
    for (size_t group = 0; group < entry.groups.size(); ++group) {
      const State held = saved.part(fmt::format("held.{}", group));
      if (!held.empty() && holder_is_present(held.text("by")))
        hold_rate(index, group, held.number("lr"), held.text("by"));
    }
  }
}

}  // namespace fulmen::detail
