#pragma once

#include <fulmen/core/state.h>

#include <optional>

namespace fulmen {

/// A rule for the number that the loss is multiplied by, so that small gradients survive float16.
/// A precision plugin chooses one in `make_loss_scaler`. Checkpoints hold its `state_dict`.
class LossScaler : public Stateful {
 public:
  /// A positive number that float32 can hold. It is read at the start, and after each `update`.
  virtual double scale() const = 0;

  /// Called after each step. `grad_norm` is that of the true gradients, before any clip. If they
  /// have `overflowed`, it is not finite, and the step was skipped.
  virtual void update(bool overflowed, double grad_norm) = 0;

  /// Optional: the scale that `update` is going to choose, if that depends on `overflowed` alone.
  /// A GPU can then go on to the next batch without telling the host how the step went.
  virtual std::optional<double> next_scale(bool /*overflowed*/) const { return std::nullopt; }
};

}  // namespace fulmen
