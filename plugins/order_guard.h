#pragma once

#include <fulmen/plugins/error_context.h>
#include <fulmen/plugins/scaling.h>
#include <fulmen/plugins/update.h>

namespace fulmen::detail {

/// Holds user code to the order of the step: scaled gradients are read-only, and an optimizer steps
/// only inside Step.
class OrderGuard {
 public:
  OrderGuard(const std::vector<std::unique_ptr<Update>>& updates, ErrorContext& errors)
      : updates_(updates), errors_(errors) {}

  /// Runs `owner`'s function of this name, and throws if it has stepped an optimizer.
  void run(const auto& owner, std::string_view function, const auto& code) {
    errors_.run(owner, function, [&] { refusing_steps("", code); });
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

  /// From here on, any change of a scaled gradient counts.
  void watch_gradients(const Scaling& scaling, ScaledGradientGuard::Depth depth);
  /// A parameter whose scaled gradient has changed since, or null.
  const std::string* altered_gradient() const;
  /// Throws if there is one.
  void refuse_altered_gradient() const;

 private:
  const Update* stray_update() const;

  const std::vector<std::unique_ptr<Update>>& updates_;
  ErrorContext& errors_;
  std::string stray_step_;
  double scale_ = 1;
};

}  // namespace fulmen::detail
