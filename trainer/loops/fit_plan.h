#pragma once

#include <fulmen/data/data_module.h>
#include <fulmen/trainer/trainer_options.h>

#include <map>

namespace fulmen::detail {

/// What the options come to for one fit's data: its loaders, and how far each loop goes.
struct FitPlan {
  /// Turns a loader into this rank's.
  using ShareOut = std::function<DataLoader(const DataLoader&)>;

  /// Throws OptionError where the options do not fit the data.
  FitPlan(const TrainerOptions& options, DataModule& data, const ShareOut& share_out,
          std::map<int64_t, int64_t> scheduled_accumulation);

  int64_t window_size(int64_t epoch) const {
    return std::prev(accumulation.upper_bound(epoch))->second;
  }

  DataLoader train;
  int64_t train_batches;
  std::optional<DataLoader> val;
  int64_t val_batches = 0;
  /// Training batches between validations, unless those go by the clock.
  int64_t val_interval = 0;

  /// The batches in a window, from each epoch on. It starts at epoch 0.
  std::map<int64_t, int64_t> accumulation;

  std::optional<int64_t> max_epochs;
  std::optional<int64_t> max_steps;
  /// Where the first of those two limits ends the fit.
  std::optional<int64_t> planned_epochs;
  std::optional<int64_t> planned_steps;

 private:
  void find_end();
};

}  // namespace fulmen::detail
