#pragma once

#include <fulmen/trainer/hooks/dispatcher.h>
#include <fulmen/trainer/loops/batch_training.h>
#include <fulmen/trainer/loops/stopping.h>

#include <map>

namespace fulmen::detail {

/// What the options come to for one fit's data: its readers, and how far each loop goes.
class FitPlan {
 public:
  /// Throws OptionError where the options do not fit the data. With a reader of its own, the data
  /// module is asked only for validation data.
  FitPlan(const TrainerOptions& options, DataModule& data, const ReaderFactory& readers,
          Dispatcher& hooks, std::map<int64_t, int64_t> scheduled_accumulation,
          std::unique_ptr<BatchReader> own_reader);

  const TrainerOptions& options() const { return options_; }

  /// Whether `reload_dataloaders_every_n_epochs` asks for new loaders at the start of this epoch.
  bool reloads_at(int64_t epoch) const;
  /// Has the data module make the loaders that are in use in this epoch.
  void load(int64_t epoch);

  int64_t window_size(int64_t epoch) const {
    return std::prev(accumulation.upper_bound(epoch))->second;
  }

  BatchTraining::Place place_of(const BatchItem& item, int64_t epoch) const;

  std::unique_ptr<BatchReader> train;
  /// Empty if the fit does not validate.
  Readers val;
  /// Training batches between validations. 0 if those go by the clock, or by the epoch's end.
  int64_t val_interval = 0;

  /// The batches in a window, from each epoch on. It starts at epoch 0.
  std::map<int64_t, int64_t> accumulation;

  Limits limits;
  /// Where the limit of epochs or steps ends the fit, going by the first epoch's loader.
  std::optional<int64_t> planned_epochs;
  std::optional<int64_t> planned_steps;

 private:
  ReaderOptions reader_options(const BatchCount& limit, const std::string& name) const;
  void load_training_data();
  void find_val_interval();
  void find_end(int64_t train_batches);

  const TrainerOptions& options_;
  DataModule& data_;
  const ReaderFactory& readers_;
  Dispatcher& hooks_;
  bool has_own_reader_;
};

}  // namespace fulmen::detail
