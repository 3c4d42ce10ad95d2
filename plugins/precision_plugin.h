#pragma once

#include <fulmen/core/state.h>
#include <fulmen/plugins/amp_options.h>
#include <fulmen/precision/autocast.h>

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
  PrecisionPlugin(const PrecisionPlugin&) = delete;
  PrecisionPlugin& operator=(const PrecisionPlugin&) = delete;
  ~PrecisionPlugin() override;

  /// The type that forward passes are autocast to, if any. Asked before each of them.
  virtual std::optional<at::ScalarType> autocast_dtype() const { return autocast_dtype_; }

  /// Applied to each tensor of a batch before the module sees it.
  virtual at::Tensor convert_input(const at::Tensor& input) const { return input; }

  /// 1 without a scaler.
  double loss_scale() const;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 protected:
  /// With float16 as `autocast_dtype`, the loss scale is dynamic unless `options` say otherwise.
  PrecisionPlugin(std::optional<at::ScalarType> autocast_dtype, const AmpOptions& options);

 private:
  friend detail::Stepper& detail::stepper_of(PrecisionPlugin& plugin);

  std::optional<at::ScalarType> autocast_dtype_;
  std::unique_ptr<detail::Stepper> stepper_;
};

/// Float32 throughout: `32-true`.
class FullPrecision : public PrecisionPlugin {
 public:
  using Options = AmpOptions;
  explicit FullPrecision(const Options& options = {});
};

}  // namespace fulmen
