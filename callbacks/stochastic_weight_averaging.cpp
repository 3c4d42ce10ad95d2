#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/callbacks/batch_norms.h>
#include <fulmen/callbacks/ema_weight_averaging.h>
#include <fulmen/callbacks/stochastic_weight_averaging.h>
#include <fulmen/core/console.h>
#include <fulmen/core/refusal.h>
#include <fulmen/trainer/manual_module.h>
#include <fulmen/trainer/module.h>

#include <cmath>
#include <numbers>

namespace fulmen {
namespace {

constexpr const char* kSwaName = "StochasticWeightAveraging";

// Counts the layers in training mode that have a running mean, whatever their class.
size_t count_running_statistics(const torch::nn::Module& module) {
  const auto buffers = module.named_buffers(/*recurse=*/false);
  const at::Tensor* mean = buffers.find("running_mean");
  size_t count = module.is_training() && mean != nullptr && mean->defined() ? 1 : 0;
  for (const auto& child : module.children()) count += count_running_statistics(*child);
  return count;
}

bool can_forward_again(const Context& context) {
  if (dynamic_cast<const ManualModule*>(&context.module()) != nullptr) return false;
  const std::optional<DataLoader> loader = context.data().train_dataloader();
  return loader && loader->dataset();
}

void refuse_stale_statistics() {
  detail::refuse_unless_saved(
      kSwaName,
      "StochasticWeightAveraging has to take batch norm's statistics anew, which it cannot do for "
      "a ManualModule, a stream or a host program's batches. In trainer.callbacks, use "
      "EMAWeightAveraging, which averages the statistics too.");
}

// The statistics belong to the weights that were trained, not to their average.
void retake_batch_norm_statistics(Context& context) {
  struct Norm {
    std::optional<double>* momentum;
    std::optional<double> own_momentum;
    at::Tensor mean, variance, batches;
  };
  std::vector<Norm> norms;
  detail::for_each_batch_norm(context.module(), [&](auto& norm) {
    std::optional<double>& momentum = norm.options.momentum();
    if (!norm.is_training() || !norm.running_mean.defined()) return;
    norms.push_back(
        {&momentum, momentum, norm.running_mean, norm.running_var, norm.num_batches_tracked});
  });
  const size_t layers = count_running_statistics(context.module());
  if (layers == 0) return;
  const auto restore = c10::make_scope_exit([&] {
    for (const Norm& norm : norms) *norm.momentum = norm.own_momentum;
  });
  // Without a momentum, a norm takes the plain mean of the batches that it has counted.
  for (const Norm& norm : norms) {
    norm.momentum->reset();
    norm.batches.zero_();
  }
  // A norm of another class keeps its momentum, and forgets the old statistics only by degrees.
  constexpr int64_t kBatchesToForget = 100;
  const int64_t batches = std::max<int64_t>(context.num_batches(), 1);
  for (int64_t done = 0; done < (layers > norms.size() ? kBatchesToForget : 1); done += batches) {
    if (context.forward_training_data()) continue;
    refuse_stale_statistics();
    break;
  }
  for (const Norm& norm : norms) {
    if (context.world_size() == 1) return;
    const at::Tensor share = norm.batches.to(at::kDouble).add(1e-9);
    const at::Tensor total = context.all_reduce(share, Reduce::sum);
    for (const at::Tensor& statistic : {norm.mean, norm.variance})
      statistic.copy_(context.all_reduce(statistic.to(at::kDouble) * share, Reduce::sum) / total);
    norm.batches.copy_(context.all_reduce(norm.batches, Reduce::max));
  }
}

// A group with a name is another callback's, which sets its rate.
std::vector<GroupSettings> unnamed_groups(const Context& context) {
  std::vector<GroupSettings> groups = context.group_settings(0);
  std::erase_if(groups, [](const GroupSettings& group) { return !group.name.empty(); });
  return groups;
}

}  // namespace

void StochasticWeightAveragingOptions::describe(Schema& schema) {
  schema.field("swa_lrs", swa_lrs, "The learning rate to average at, or one for each group")
      .required()
      .above(0);
  schema.field("swa_epoch_start", swa_epoch_start,
               "The first epoch, counted from 1, or a fraction of max_epochs");
  schema.field("annealing_epochs", annealing_epochs, "Epochs to reach that rate in").min(0);
  schema.field("annealing_strategy", annealing_strategy, "The shape of the way there")
      .one_of({"cos", "linear"});
  detail::describe_average_device(schema, device);
  schema.unsupported("avg_fn", {}, "The mean is plain; EMAWeightAveraging has a moving one.");
}

StochasticWeightAveraging::StochasticWeightAveraging(const Options& options)
    : options_(checked(options, "StochasticWeightAveraging")) {}

void StochasticWeightAveraging::setup(Context& context, Stage stage) {
  average_ = {};
  first_rates_.clear();
  applied_at_update_ = -1;
  if (stage != Stage::fit) return;
  for (const auto& callback : context.options().callbacks) {
    if (dynamic_cast<const EMAWeightAveraging*>(callback.get()) == nullptr) continue;
    detail::refuse_unless_saved(kSwaName,
                                "EMAWeightAveraging and StochasticWeightAveraging would both set "
                                "the final weights. Keep one of them in trainer.callbacks.");
  }
  if (count_running_statistics(context.module()) > 0 && !can_forward_again(context))
    refuse_stale_statistics();
  if (options_.swa_epoch_start.is_fraction() && context.options().max_epochs.value_or(-1) < 0) {
    throw OptionError("trainer.max_epochs",
                      "sets no limit for swa_epoch_start to be a fraction of. Set it, or make "
                      "swa_epoch_start a whole number.");
  }
}

void StochasticWeightAveraging::on_fit_start(Context& context) {
  average_.complete(context);
  if (context.optimizer_count() != 1) {
    throw OptionError("trainer.callbacks",
                      fmt::format("has StochasticWeightAveraging, which takes one optimizer, not "
                                  "{}. Use EMAWeightAveraging.",
                                  context.optimizer_count()));
  }
  const size_t groups = unnamed_groups(context).size();
  if (options_.swa_lrs.size() == 1 || options_.swa_lrs.size() == groups) return;
  throw OptionError("trainer.callbacks",
                    fmt::format("has {} swa_lrs. Give one, or one for each of the {} groups.",
                                options_.swa_lrs.size(), groups));
}

void StochasticWeightAveraging::on_train_epoch_start(Context& context) {
  const int64_t start = options_.swa_epoch_start.of(context.options().max_epochs.value_or(0));
  // Once begun it goes on, though a resumed run with more epochs would have begun later.
  if (average_.count() == 0 && context.current_epoch() + 1 < start) return;
  const std::vector<GroupSettings> groups = unnamed_groups(context);
  if (first_rates_.size() != groups.size()) {
    first_epoch_ = context.current_epoch();
    first_rates_.clear();
    for (const GroupSettings& group : groups) first_rates_.push_back(group.lr);
  }
  anneal(context, context.current_epoch() - first_epoch_);
  const int64_t applied = detail::applied_windows(context);
  if (std::exchange(applied_at_update_, applied) == applied) return;
  average_.add(context, 1 / static_cast<double>(average_.count() + 1), /*averages_buffers=*/false,
               options_.device == "cpu");
}

void StochasticWeightAveraging::anneal(Context& context, int64_t epochs) {
  double way = epochs >= options_.annealing_epochs
                   ? 1
                   : static_cast<double>(epochs) / static_cast<double>(options_.annealing_epochs);
  if (options_.annealing_strategy == "cos") way = (1 - std::cos(std::numbers::pi * way)) / 2;
  for (size_t group = 0; group < first_rates_.size(); ++group) {
    const double goal = options_.swa_lrs[options_.swa_lrs.size() > 1 ? group : 0];
    context.hold_learning_rate(0, group, std::lerp(first_rates_[group], goal, way));
  }
}

void StochasticWeightAveraging::on_train_end(Context& context) {
  const bool is_early = context.current_epoch() < context.options().max_epochs.value_or(0);
  // An average of the untrained weights alone would undo the whole run.
  if (is_early || applied_at_update_ <= 0) {
    note(fmt::format("StochasticWeightAveraging: {}, so the module keeps its last weights.",
                     is_early ? "the fit has ended before max_epochs"
                              : "no epoch from swa_epoch_start on began with trained weights"));
    return;
  }
  State parameters = average_.weights();
  for (const auto& buffer : context.module().named_buffers()) parameters.erase(buffer.key());
  context.set_weights(parameters);
  retake_batch_norm_statistics(context);
}

State StochasticWeightAveraging::state_dict() const {
  State state = average_.state_dict();
  state.set_integer("applied_at_update", applied_at_update_);
  if (!first_rates_.empty()) state.set_integer("first_epoch", first_epoch_);
  for (size_t group = 0; group < first_rates_.size(); ++group)
    state.set_number(fmt::format("first_lr.{}", group), first_rates_[group]);
  return state;
}

void StochasticWeightAveraging::load_state_dict(const State& state) {
  average_.load_state_dict(state);
  applied_at_update_ = state.integer("applied_at_update");
  if (state.contains("first_epoch")) first_epoch_ = state.integer("first_epoch");
  const State rates = state.part("first_lr");
  first_rates_.resize(rates.tensors().size());
  for (size_t group = 0; group < first_rates_.size(); ++group)
    first_rates_[group] = rates.number(std::to_string(group));
}

}  // namespace fulmen
