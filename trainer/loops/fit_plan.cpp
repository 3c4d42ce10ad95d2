#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/trainer/loops/fit_plan.h>

namespace fulmen::detail {
namespace {

int64_t divide_up(int64_t count, int64_t size) {
  return count / size + (count % size != 0 ? 1 : 0);
}

std::optional<int64_t> epoch_limit(const TrainerOptions& options, bool has_own_reader) {
  if (options.max_epochs) return *options.max_epochs < 0 ? std::nullopt : options.max_epochs;
  if (options.max_steps >= 0 || options.max_time || has_own_reader) return std::nullopt;
  warn("trainer.max_epochs is not set, so it is 1000. Set it to -1 to train without end.");
  return 1000;
}

}  // namespace

FitPlan::FitPlan(const TrainerOptions& options, DataModule& data, const ReaderFactory& readers,
                 Dispatcher& hooks, std::map<int64_t, int64_t> scheduled_accumulation,
                 std::unique_ptr<BatchReader> own_reader)
    : train(std::move(own_reader)),
      accumulation(std::move(scheduled_accumulation)),
      options_(options),
      data_(data),
      readers_(readers),
      hooks_(hooks),
      has_own_reader_(train != nullptr) {
  load(0);
  accumulation.emplace(0, options.accumulate_grad_batches);
  limits = {.max_epochs = epoch_limit(options, has_own_reader_),
            .max_steps = options.max_steps >= 0 ? std::optional(options.max_steps) : std::nullopt,
            .max_time = options.max_time,
            .min_epochs = options.min_epochs.value_or(0),
            .min_steps = options.min_steps.value_or(0)};
  if (!train->size()) {
    planned_epochs = limits.max_epochs;
    planned_steps = limits.max_steps;
  } else if (train->size() > 0) {
    find_end(*train->size());
  }
}

BatchTraining::Place FitPlan::place_of(const BatchItem& item, int64_t epoch) const {
  const int64_t size = window_size(epoch);
  const int64_t start = item.index - item.index % size;
  return {.share = train->share(
              start, start + std::min(size, std::numeric_limits<int64_t>::max() - start)),
          .ends_window = item.is_last || (item.index + 1) % size == 0};
}

bool FitPlan::reloads_at(int64_t epoch) const {
  const int64_t every = options_.reload_dataloaders_every_n_epochs;
  return every > 0 && epoch > 0 && epoch % every == 0;
}

void FitPlan::load(int64_t epoch) {
  data_.loader_epoch_ =
      epoch - epoch % std::max<int64_t>(options_.reload_dataloaders_every_n_epochs, 1);
  if (!has_own_reader_) load_training_data();
  std::vector<DataLoader> loaders;
  if (options_.limit_val_batches.value() > 0)
    hooks_.invoke(data_, "val_dataloader", [&] { loaders = data_.val_dataloaders(); });
  val = readers_.make_all(loaders, reader_options(options_.limit_val_batches, "limit_val_batches"));
  if (train->size() != 0) find_val_interval();
}

ReaderOptions FitPlan::reader_options(const BatchCount& limit, const std::string& name) const {
  const bool overfits = options_.overfit_batches.value() > 0;
  return {limit, overfits ? "overfit_batches" : name, overfits};
}

void FitPlan::load_training_data() {
  // The old loader's thread must end before the data module changes what it reads.
  if (train) train->pause();
  std::optional<DataLoader> loader;
  hooks_.invoke(data_, "train_dataloader", [&] { loader = data_.train_dataloader(); });
  if (!loader) {
    throw OptionError(
        "data", "has nothing to train on. Set its 'train' option, or override train_dataloader.");
  }
  const BatchCount& limit = options_.limit_train_batches;
  train = readers_.make(*loader, reader_options(limit, "limit_train_batches"));
  if (train->size() != 0 || limit.value() == 0) return;
  throw OptionError(
      "data",
      fmt::format(
          "has {} samples to train on, which make no batch. Add samples, or lower batch_size.",
          loader->dataset() ? loader->dataset()->size() : 0));
}

void FitPlan::find_val_interval() {
  const auto* interval = std::get_if<BatchCount>(&options_.val_check_interval);
  const std::optional<int64_t> batches = train->size();
  val_interval = 0;
  if (interval == nullptr || val.empty()) return;
  if (interval->is_fraction() && (!batches || (interval->value() == 1 && !train->dataset()))) {
    if (interval->value() == 1) return;
    throw OptionError(
        "trainer.val_check_interval",
        "is a fraction, but the training data has no size. Give a number of batches.");
  }
  val_interval = std::max<int64_t>(1, interval->of(batches.value_or(0)));
  if (batches && val_interval > *batches && options_.check_val_every_n_epoch) {
    throw OptionError("trainer.val_check_interval",
                      fmt::format("is {}, but an epoch has {} batches. Lower it, or set "
                                  "check_val_every_n_epoch to null to count across epochs.",
                                  val_interval, *batches));
  }
}

// Goes through the stretches of epochs that have one size of window, until a limit is met.
void FitPlan::find_end(int64_t train_batches) {
  constexpr int64_t kNever = std::numeric_limits<int64_t>::max();
  const std::optional<int64_t> max_epochs = limits.max_epochs;
  const std::optional<int64_t> max_steps = limits.max_steps;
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
