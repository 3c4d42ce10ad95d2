#pragma once

#include <fulmen/plugins/step/error_context.h>
#include <fulmen/precision/loss_scaler.h>

#include <memory>

namespace fulmen::detail {

/// Holds a LossScaler to its contract, and the scale still between one update and the next.
class Scaling {
 public:
  /// Null for no scale. `errors` is null outside a run.
  Scaling(std::unique_ptr<LossScaler> scaler, ErrorContext* errors);
  void leave_run() { errors_ = nullptr; }

  bool is_active() const { return scaler_ != nullptr; }
  double scale() const { return scale_; }
  /// Whether the next backward pass is known to give true gradients.
  bool is_one() const { return scale_ == 1 && !scale_on_device_.defined(); }
  /// That pass's scale, in float32.
  at::Tensor as_tensor() const;
  /// The loss times the scale and `factor`.
  at::Tensor scaled(const at::Tensor& loss, double factor) const;
  void update(bool overflowed, double grad_norm);

  /// Whether the next backward pass can do without `update`, by way of the function below.
  bool can_run_ahead() const { return !scaler_ || next_scale(false).has_value(); }
  /// Has the device choose the next scale, by a flag that the host has not read.
  void run_ahead(const at::Tensor& overflowed);

  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  void read_scale();
  std::optional<double> next_scale(bool overflowed) const;
  /// Runs the scaler's function of this name.
  auto call(std::string_view function, const auto& code) const {
    return errors_ != nullptr ? errors_->run(*scaler_, function, code) : code();
  }

  std::unique_ptr<LossScaler> scaler_;
  ErrorContext* errors_;
  double scale_ = 1;
  /// The scaler has changed the scale, so it has state.
  bool has_moved_ = false;
  /// From `run_ahead` to `update`.
  at::Tensor scale_on_device_;
};

}  // namespace fulmen::detail
