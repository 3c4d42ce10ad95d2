#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace fulmen {

using Metrics = std::map<std::string, double>;

/// The metric that `watcher` acts on. Throws InputError, with the names that there are, when it
/// has not been logged.
double monitored_metric(const Metrics& metrics, const std::string& name,
                        const std::string& watcher);

/// A metric's latest value, and the weights that it measured.
struct Measurement {
  double value = 0;
  /// The training batches that had been run, or begun, when it was logged. This tells the weights
  /// apart better than a step does, since a batch can change buffers without a step.
  int64_t batches = 0;
  /// No batch has been trained on since, so it describes the module as it is now.
  bool is_current = false;
};

/// The numbers are in checkpoints.
enum class Reduce : uint8_t { mean = 0, sum = 1, min = 2, max = 3 };

/// How a logged value is kept. The defaults are Lightning's: per step during a training batch, and
/// per epoch anywhere else. With both, the two are named `<name>_step` and `<name>_epoch`.
struct LogOptions {
  std::optional<bool> on_step;
  std::optional<bool> on_epoch;
  bool prog_bar = false;
  bool logger = true;
  /// The value's weight in the epoch's mean; by default the batch's size.
  std::optional<int64_t> batch_size;
  Reduce reduce = Reduce::mean;
  /// With several loaders, false gives one value for all of them, under the plain name.
  bool add_dataloader_idx = true;
};

}  // namespace fulmen
