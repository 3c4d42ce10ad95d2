#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/trainer/loops/fit_plan.h>

namespace fulmen::detail {
namespace {

int64_t divide_up(int64_t count, int64_t size) {
  return count / size + (count % size != 0 ? 1 : 0);
}

DataLoader in_order_if_overfitting(const DataLoader& loader, const TrainerOptions& options) {
  if (options.overfit_batches.value() == 0) return loader;
  DataLoaderOptions in_order = loader.options();
  in_order.shuffle = false;
  return DataLoader(loader.dataset(), in_order);
}

DataLoader training_loader(const TrainerOptions& options, DataModule& data,
                           const FitPlan::ShareOut& share_out) {
  std::optional<DataLoader> loader = data.train_dataloader();
  if (!loader) {
    throw OptionError(
        "data", "has nothing to train on. Set its 'train' option, or override train_dataloader.");
  }
  loader = share_out(in_order_if_overfitting(*loader, options));
  if (loader->size() == 0) {
    throw OptionError(
        "data",
        fmt::format(
            "has {} samples to train on, which make no batch. Add samples, or lower batch_size.",
            loader->dataset()->size()));
  }
  return *loader;
}

std::string limit_option(const TrainerOptions& options, const std::string& usual) {
  return options.overfit_batches.value() > 0 ? "overfit_batches" : usual;
}

std::optional<int64_t> epoch_limit(const TrainerOptions& options) {
  if (options.max_epochs) return *options.max_epochs < 0 ? std::nullopt : options.max_epochs;
  if (options.max_steps >= 0 || options.max_time) return std::nullopt;
  warn("trainer.max_epochs is not set, so it is 1000. Set it to -1 to train without end.");
  return 1000;
}

}  // namespace

FitPlan::FitPlan(const TrainerOptions& options, DataModule& data, const ShareOut& share_out,
                 std::map<int64_t, int64_t> scheduled_accumulation)
    : train(training_loader(options, data, share_out)),
      train_batches(limited_batches(options.limit_train_batches, train.size(),
                                    limit_option(options, "limit_train_batches"))),
      accumulation(std::move(scheduled_accumulation)),
      max_epochs(epoch_limit(options)) {
  accumulation.emplace(0, options.accumulate_grad_batches);
  if (options.max_steps >= 0) max_steps = options.max_steps;

  if (const auto loader =
          options.limit_val_batches.value() > 0 ? data.val_dataloader() : std::nullopt) {
    val = share_out(in_order_if_overfitting(*loader, options));
    val_batches = limited_batches(options.limit_val_batches, val->size(),
                                  limit_option(options, "limit_val_batches"));
  }
  if (train_batches == 0) return;
  if (const auto* interval = std::get_if<BatchCount>(&options.val_check_interval)) {
    val_interval = std::max<int64_t>(1, interval->of(train_batches));
  }
  if (val_batches > 0 && val_interval > train_batches && options.check_val_every_n_epoch) {
    throw OptionError("trainer.val_check_interval",
                      fmt::format("is {}, but an epoch has {} batches. Lower it, or set "
                                  "check_val_every_n_epoch to null to count across epochs.",
                                  val_interval, train_batches));
  }
  find_end();
}

// Goes through the stretches of epochs that have one size of window, until a limit is met.
void FitPlan::find_end() {
  constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
  int64_t steps = 0;
  for (auto stretch = accumulation.begin(); stretch != accumulation.end(); ++stretch) {
    const auto next = std::next(stretch);
    const int64_t end =
        std::min(next != accumulation.end() ? next->first : kNever, max_epochs.value_or(kNever));
    const int64_t steps_per_epoch = divide_up(train_batches, stretch->second);
    const int64_t epochs_to_limit = divide_up(max_steps.value_or(kNever) - steps, steps_per_epoch);
    if (epochs_to_limit <= end - stretch->first) {
      planned_steps = max_steps;
      if (max_steps) planned_epochs = stretch->first + epochs_to_limit;
      return;
    }
    steps += (end - stretch->first) * steps_per_epoch;
    if (end != max_epochs) continue;
    planned_steps = steps;
    planned_epochs = end;
    return;
  }
}

}  // namespace fulmen::detail
