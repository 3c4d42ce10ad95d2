#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/trainer/loops/fit_plan.h>
#include <fulmen/trainer/run.h>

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

FitPlan::FitPlan(Run& run, std::unique_ptr<BatchReader> own_reader)
    : train(std::move(own_reader)),
      accumulation(run.context.scheduled_accumulation()),
      run_(run),
      has_own_reader_(train != nullptr) {
  load(0);
  accumulation.emplace(0, run.options.accumulate_grad_batches);
  max_epochs = epoch_limit(run.options, has_own_reader_);
  if (run.options.max_steps >= 0) max_steps = run.options.max_steps;
  if (!train->size()) {
    planned_epochs = max_epochs;
    planned_steps = max_steps;
  } else if (train->size() > 0) {
    find_end(*train->size());
  }
}

bool FitPlan::reloads_at(int64_t epoch) const {
  const int64_t every = run_.options.reload_dataloaders_every_n_epochs;
  return every > 0 && epoch > 0 && epoch % every == 0;
}

void FitPlan::load(int64_t epoch) {
  const TrainerOptions& options = run_.options;
  run_.data.loader_epoch_ =
      epoch - epoch % std::max<int64_t>(options.reload_dataloaders_every_n_epochs, 1);
  if (!has_own_reader_) load_training_data();
  std::vector<DataLoader> loaders;
  if (options.limit_val_batches.value() > 0)
    run_.hooks.invoke(run_.data, "val_dataloader", [&] { loaders = run_.data.val_dataloaders(); });
  val = make_readers(run_, loaders, reader_options(options.limit_val_batches, "limit_val_batches"));
  if (train->size() != 0) find_val_interval();
}

ReaderOptions FitPlan::reader_options(const BatchCount& limit, const std::string& name) const {
  const bool overfits = run_.options.overfit_batches.value() > 0;
  return {limit, overfits ? "overfit_batches" : name, overfits};
}

void FitPlan::load_training_data() {
  // The old loader's thread must end before the data module changes what it reads.
  if (train) train->pause();
  std::optional<DataLoader> loader;
  run_.hooks.invoke(run_.data, "train_dataloader", [&] { loader = run_.data.train_dataloader(); });
  if (!loader) {
    throw OptionError(
        "data", "has nothing to train on. Set its 'train' option, or override train_dataloader.");
  }
  const BatchCount& limit = run_.options.limit_train_batches;
  train = make_reader(*loader, reader_options(limit, "limit_train_batches"), run_.trainer.placement,
                      run_.step.errors);
  if (train->size() != 0 || limit.value() == 0) return;
  throw OptionError(
      "data",
      fmt::format(
          "has {} samples to train on, which make no batch. Add samples, or lower batch_size.",
          loader->dataset() ? loader->dataset()->size() : 0));
}

void FitPlan::find_val_interval() {
  const auto* interval = std::get_if<BatchCount>(&run_.options.val_check_interval);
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
  if (batches && val_interval > *batches && run_.options.check_val_every_n_epoch) {
    throw OptionError("trainer.val_check_interval",
                      fmt::format("is {}, but an epoch has {} batches. Lower it, or set "
                                  "check_val_every_n_epoch to null to count across epochs.",
                                  val_interval, *batches));
  }
}

// Goes through the stretches of epochs that have one size of window, until a limit is met.
void FitPlan::find_end(int64_t train_batches) {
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
