#pragma once

#include <fulmen/trainer/hooks.h>
#include <fulmen/trainer/readers/batch_reader.h>

namespace fulmen::detail {

/// Takes a training batch through the Step: automatically, or as a ManualModule says.
class BatchTraining : public Stateful {
 public:
  /// What a batch is to its window.
  struct Place {
    /// See BatchReader::share.
    double share;
    bool ends_window;
  };

  /// The forward and the backward pass.
  virtual Loss run_batch(const BatchItem& item, const Place& place) = 0;
  /// After a window's last batch: steps, unless that is the module's business. Returns whether an
  /// optimizer has stepped, or skipped.
  virtual bool step() = 0;
  /// Ends that step, whose number this is, and has the hooks, schedules and logs learn how it went.
  virtual void end_step(int64_t number) = 0;
  /// Whether gradients are waiting for their step.
  virtual bool has_gradients() const = 0;
  /// That, and the loop can wait for that step, since it knows when it comes.
  virtual bool is_inside_window() const = 0;
};

}  // namespace fulmen::detail
