#pragma once

#include <fulmen/backend/forward_scope.h>
#include <fulmen/core/state.h>
#include <fulmen/plugins/precision_policy.h>

#include <memory>

namespace fulmen {

class PrecisionPlugin;

namespace detail {
class Scaling;
class PluginConnector;
const PrecisionSettings& settings_of(const PrecisionPlugin& plugin);
}  // namespace detail

/// Decides in which types a model computes, and how its loss is scaled. The step calls the virtual
/// functions below, in an order that no plugin can change.
class PrecisionPlugin : public Stateful {
 public:
  /// Float32 throughout, until a subclass says otherwise.
  PrecisionPlugin() : PrecisionPlugin({}, {}) {}
  /// Internal.
  PrecisionPlugin(const detail::PrecisionPolicy& policy, const AmpOptions& options);
  PrecisionPlugin(const PrecisionPlugin&) = delete;
  PrecisionPlugin& operator=(const PrecisionPlugin&) = delete;
  ~PrecisionPlugin() override;

  /// Called once, when the module is on its device, and before its weights are loaded and its
  /// optimizers are built. In your own loop, it comes with the first forward pass.
  virtual void convert_module(torch::nn::Module& /*module*/) {}

  /// Called once for each run. Null, which is the default, leaves the loss as it is.
  virtual std::unique_ptr<LossScaler> make_loss_scaler() const { return nullptr; }

  /// Called before each forward pass. By default, it enters autocast to `autocast_dtype()`.
  virtual void enter_forward(ForwardScope& scope);
  /// The type that forward passes are autocast to, if any.
  virtual std::optional<at::ScalarType> autocast_dtype() const;

  /// Whether the batch's tensor of this name goes through `convert_input`.
  virtual bool converts_input(const std::string& /*name*/) const { return true; }
  /// Applied before the module sees a batch. By default, floating-point tensors take the type that
  /// the model was cast to.
  virtual at::Tensor convert_input(const at::Tensor& input) const;

  /// Called after the optimizers' step, also if that was skipped. It may change weights.
  virtual void after_step() {}

  /// 1 without a scaler.
  double loss_scale() const;

 protected:
  /// For `convert_module`: casts floating-point parameters, and keeps float32 masters if asked
  /// to. Hooks and optimizers then see the masters in their place.
  void cast_module(torch::nn::Module& module, const CastOptions& options);
  /// The cast, and the scaler, that the `amp` options ask for. The scaler may be null.
  const CastOptions& cast_options() const { return settings_.cast; }
  std::unique_ptr<LossScaler> make_grad_scaler() const;

 private:
  friend class detail::PluginConnector;
  friend const detail::PrecisionSettings& detail::settings_of(const PrecisionPlugin& plugin);

  detail::Scaling& scaling() const;

  detail::PrecisionSettings settings_;
  // Made on first use, since a constructor cannot call a subclass's `make_loss_scaler`.
  mutable std::unique_ptr<detail::Scaling> scaling_;
  detail::PluginConnector* connector_ = nullptr;
};

/// No 16-bit types. By default, `32-true`; also `64-true` and `O0`.
class FullPrecision : public PrecisionPlugin {
 public:
  using Options = AmpOptions;
  explicit FullPrecision(const Options& options = {});
  using PrecisionPlugin::PrecisionPlugin;

  void convert_module(torch::nn::Module& module) override { cast_module(module, cast_options()); }
  std::unique_ptr<LossScaler> make_loss_scaler() const override { return make_grad_scaler(); }
};

/// A model that is cast to 16 bits, with or without master weights. By default, `16-true`; also
/// `bf16-true`, `O2` and `O3`.
class HalfPrecision : public PrecisionPlugin {
 public:
  using Options = AmpOptions;
  explicit HalfPrecision(const Options& options = {});
  using PrecisionPlugin::PrecisionPlugin;

  void convert_module(torch::nn::Module& module) override { cast_module(module, cast_options()); }
  std::unique_ptr<LossScaler> make_loss_scaler() const override { return make_grad_scaler(); }
  /// All but the targets, "y". They meet only the float32 loss, and rounding would change the task.
  bool converts_input(const std::string& name) const override;
};

}  // namespace fulmen
