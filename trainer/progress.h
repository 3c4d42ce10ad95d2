#pragma once

#include <cstdint>
#include <optional>

namespace fulmen::detail {

/// Where a fit stands. A run starts with the last fit's, or a checkpoint's. From then on FitLoop
/// writes it, but for `stop_requested`.
struct Progress {
  /// A checkpoint can be written from any hook, and the run that resumes from it must neither
  /// repeat nor miss what follows. The numbers are in checkpoints.
  enum class Next : uint8_t {
    epoch_start = 0,
    batch = 1,
    validation = 2,
    after_validation = 3,
    after_epoch = 4
  };

  int64_t epoch = 0;
  int64_t global_step = 0;
  /// Those of this epoch that are done, and those of all epochs.
  int64_t batch = 0;
  int64_t total_batches = 0;
  /// The epoch's last batch is done.
  bool epoch_is_complete = false;
  Next next = Next::epoch_start;
  /// Decided once for each batch, from `on_train_batch_end` on.
  std::optional<bool> validation_is_due;
  /// As BatchTraining says after each batch.
  bool has_gradients = false;
  bool is_inside_window = false;
  /// RankSync sets it on all ranks at once.
  bool stop_requested = false;
};

}  // namespace fulmen::detail
