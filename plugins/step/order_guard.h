#pragma once

#include <fulmen/plugins/step/error_context.h>
#include <fulmen/plugins/step/scaling.h>
#include <fulmen/plugins/step/update.h>
#include <fulmen/precision/gradient_use.h>

namespace fulmen::detail {

/// Holds user code to the order of the step: gradients come from fulmen's backward pass, scaled
/// ones are only looked at, and an optimizer steps only inside Step.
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

  /// From here on, any change of a scaled gradient counts, and any update that is made from one.
  void watch_gradients(const Scaling& scaling, const std::vector<NamedParameter>& untrained,
                       ScaledGradientGuard::Depth depth);
  /// Ahead of a backward pass.
  void stop_watching();
  /// Watches only those that stay scaled while these optimizers step.
  void watch_all_but(Updates stepping, const Scaling& scaling);
  std::optional<ScaledGradientGuard::Misuse> misused_gradient() const;
  /// Throws if there is one.
  void refuse_altered_gradient() const;

  /// Throws if a plain `backward()` has left a gradient since this was last called, or the next.
  void refuse_plain_backward(std::string_view suspect, std::string_view advice);
  void allow_plain_backward() { plain_gradients_ = plain_gradients(); }

 private:
  const Update* stray_update() const;
  void watch_others(std::vector<NamedParameter> parameters, ScaledGradientGuard::Depth depth);

  const std::vector<std::unique_ptr<Update>>& updates_;
  ErrorContext& errors_;
  std::string stray_step_;
  double scale_ = 1;
  /// Parameters with scaled gradients that no Update's guard covers.
  std::vector<NamedParameter> others_;
  std::optional<ScaledGradientGuard> others_guard_;
  uint64_t plain_gradients_ = plain_gradients();
};

}  // namespace fulmen::detail
