#pragma once

#include <fulmen/core/assignment.h>
#include <fulmen/plugins/step/device_checks.h>
#include <fulmen/plugins/step/error_context.h>
#include <fulmen/plugins/step/managed_model.h>
#include <fulmen/plugins/step/scaling.h>
#include <fulmen/precision/gradient_use.h>

namespace fulmen::detail {

/// Throws Error.
[[noreturn]] void out_of_order(std::string_view call, std::string_view expected);

/// Holds user code to the order of the step: gradients come from fulmen's backward pass, scaled
/// ones are only looked at, and an optimizer steps only inside Step.
class OrderGuard {
 public:
  OrderGuard(const ManagedModel& model, ErrorContext& errors) : model_(model), errors_(errors) {}

  /// Runs `owner`'s function of this name, and throws if it has stepped an optimizer.
  void run(const auto& owner, std::string_view function, const auto& code) {
    errors_.run(owner, function, [&] { refusing_steps("", code); });
  }
  /// The same for fulmen's backward pass, in which the user's hooks run.
  void run_backward(const auto& code) {
    const OwnBackward not_plain;
    errors_.run_stage("The backward pass",
                      [&] { refusing_steps("a tensor's hook in the backward pass", code); });
  }
  /// The same for code that the error context has no name for.
  void refusing_steps(std::string_view suspect, const auto& code) {
    try {
      code();
    } catch (...) {
      // Whatever a stray step throws, the step is the thing to mend.
      refuse_stray_step(suspect);
      throw;
    }
    refuse_stray_step(suspect);
  }

  bool saw_stray_step() const { return stray_update() != nullptr; }
  /// Once an optimizer has stepped by itself, this throws for good.
  void refuse_stray_step(std::string_view suspect = "");

  /// While the result lives, `on_before_optimizer_step` is running.
  Assignment<bool> enter_step_hook() { return {in_step_hook_, true}; }
  void refuse_inside_step(std::string_view call) const;
  /// See StepGuard::watch_weights. Call it after fulmen's own reads of gradients. Scaled ones have
  /// a guard of their own.
  void watch_weights() const;

  /// From here on, any change of a scaled gradient counts, and any update that is made from one.
  void watch_gradients(const Scaling& scaling, ScaledGradientGuard::Depth depth);
  /// Ahead of a backward pass.
  void stop_watching();
  /// Watches only those that stay scaled while these optimizers step.
  void watch_all_but(Updates stepping, const Scaling& scaling);
  std::optional<ScaledGradientGuard::Misuse> misused_gradient() const;
  /// Throws if there is one.
  void refuse_altered_gradient() const;

  /// Throws if a plain `backward()` has left a gradient since the last call of either of these.
  void refuse_plain_backward(std::string_view suspect, std::string_view advice);
  void allow_plain_backward() { plain_gradients_ = plain_gradients(); }

  DeviceChecks& device_checks() { return device_checks_; }

 private:
  const Update* stray_update() const;
  void watch_scaled_gradients(double scale, ScaledGradientGuard::Depth depth);
  void watch_others(std::vector<NamedParameter> parameters, ScaledGradientGuard::Depth depth);

  const ManagedModel& model_;
  ErrorContext& errors_;
  std::string stray_step_;
  bool in_step_hook_ = false;
  DeviceChecks device_checks_;
  double scale_ = 1;
  /// Parameters with scaled gradients that no Update's guard covers.
  std::vector<NamedParameter> others_;
  std::optional<ScaledGradientGuard> others_guard_;
  uint64_t plain_gradients_ = plain_gradients();
};

}  // namespace fulmen::detail
