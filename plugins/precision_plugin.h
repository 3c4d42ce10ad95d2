#pragma once

#include <fulmen/core/state.h>
#include <fulmen/plugins/precision_policy.h>

#include <memory>

namespace fulmen {

class PrecisionPlugin;

namespace detail {
class Stepper;
Stepper& stepper_of(PrecisionPlugin& plugin);
}  // namespace detail

/// Decides in which types a model computes, and owns the step. A subclass chooses the types and
/// the loss scale; it cannot change the step's order.
class PrecisionPlugin : public Stateful {
 public:
  /// Internal: derive from NativeAmp, HalfPrecision or FullPrecision.
  PrecisionPlugin(const detail::PrecisionPolicy& policy, const AmpOptions& options);
  PrecisionPlugin(const PrecisionPlugin&) = delete;
  PrecisionPlugin& operator=(const PrecisionPlugin&) = delete;
  ~PrecisionPlugin() override;

  /// The type that forward passes are autocast to, if any. Asked before each of them.
  virtual std::optional<at::ScalarType> autocast_dtype() const;

  /// Applied to each tensor of a batch before the module sees it. By default, floating-point
  /// tensors take the type that the model was cast to. With 16-bit weights, "y" is left out.
  virtual at::Tensor convert_input(const at::Tensor& input) const;

  /// 1 without a scaler.
  double loss_scale() const;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  friend detail::Stepper& detail::stepper_of(PrecisionPlugin& plugin);

  std::unique_ptr<detail::Stepper> stepper_;
};

/// No 16-bit types. By default, `32-true`.
class FullPrecision : public PrecisionPlugin {
 public:
  using Options = AmpOptions;
  explicit FullPrecision(const Options& options = {});
};

/// A model that is cast to 16 bits, with or without master weights. By default, `16-true`.
class HalfPrecision : public PrecisionPlugin {
 public:
  using Options = AmpOptions;
  explicit HalfPrecision(const Options& options = {});
};

}  // namespace fulmen
