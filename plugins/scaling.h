#pragma once

#include <fulmen/precision/loss_scaler.h>

#include <memory>

namespace fulmen::detail {

/// Holds a LossScaler to its contract, and the scale still between one update and the next.
class Scaling {
 public:
  /// Null for no scale.
  explicit Scaling(std::unique_ptr<LossScaler> scaler);

  bool is_active() const { return scaler_ != nullptr; }
  double scale() const { return scale_; }
  /// The loss times the scale and `factor`.
  at::Tensor scaled(const at::Tensor& loss, double factor) const;
  void update(bool overflowed, double grad_norm);

  /// Whether the next backward pass can do without `update`, by way of the function below.
  bool can_run_ahead() const { return !scaler_ || scaler_->next_scale(false).has_value(); }
  /// Has the device choose the next scale, by a flag that the host has not read.
  void run_ahead(const at::Tensor& overflowed);

  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  void read_scale();

  std::unique_ptr<LossScaler> scaler_;
  double scale_ = 1;
  /// From `run_ahead` to `update`.
  at::Tensor scale_on_device_;
};

}  // namespace fulmen::detail
