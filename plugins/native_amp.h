#pragma once

#include <fulmen/plugins/backward_options.h>
#include <fulmen/plugins/precision_plugin.h>
#include <fulmen/plugins/step_outcome.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/gradients.h>

#include <functional>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace fulmen {

namespace detail {
class OwnLoop;
}

/// Mixed precision: float32 weights, forward passes autocast to 16 bits, and a loss scale for
/// float16. It is the plugin behind `16-mixed`, `bf16-mixed` and `O1`, and serves a plain loop too:
///
///     NativeAmp amp(*model, optimizer);
///     auto loss = amp.forward([&] { return loss_of(model->forward(x), y); });
///     amp.backward(loss);
///     amp.step([](Gradients& gradients) { gradients.clip_by_norm(1.0); });
///
/// A call out of order throws an Error that says which call was expected.
class NativeAmp : public PrecisionPlugin {
 public:
  using Options = AmpOptions;

  /// For a Trainer, which makes the calls below itself.
  explicit NativeAmp(const Options& options = {});
  /// For your own loop. The model and the optimizer must outlive the plugin.
  NativeAmp(torch::nn::Module& model, torch::optim::Optimizer& optimizer,
            const Options& options = {});
  /// Internal.
  NativeAmp(const detail::PrecisionPolicy& policy, const Options& options);
  ~NativeAmp() override;

  // What mixed precision is. The weights stay in float32, so there is no `convert_module`.
  /// Autocast runs products and convolutions in 16 bits, and what needs the range in float32.
  void enter_forward(ForwardScope& scope) override;
  /// Small gradients vanish in float16, so the loss is scaled up. The scale halves when they
  /// overflow, and doubles after many steps that have not. bfloat16 has the range, and needs none.
  std::unique_ptr<LossScaler> make_loss_scaler() const override { return make_grad_scaler(); }

  // The rest is for your own loop.
  /// Calls `compute` inside autocast, and returns its result.
  template <class Compute>
  decltype(auto) forward(Compute&& compute) {
    const ForwardScope scope = begin_forward();
    return std::forward<Compute>(compute)();
  }

  /// In place of `loss.backward()`. Several calls before one step give the mean of their
  /// gradients, weighted by `weight`: do not divide the loss by their number.
  void backward(const at::Tensor& loss, double weight = 1, const BackwardOptions& options = {});

  /// In place of `clip_grad_norm_`, between `backward` and `step`. Returns the true norm.
  double clip_grad_norm(double max_norm);
  /// In place of `clip_grad_value_`, between `backward` and `step`.
  void clip_grad_value(double max_value);

  /// In place of `optimizer.step()`: unscales, calls `before_step`, steps, and updates the scale.
  /// Non-finite gradients skip the hook and the step. Afterwards the gradients are gone.
  StepOutcome step(const std::function<void(Gradients&)>& before_step = {});

  /// False leaves `forward` and `backward` to LibTorch's own CPU kernels.
  void set_fast_kernels(bool on);

  /// The loss scale, and any gradients that are waiting for their step. A Trainer saves those
  /// itself.
  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  ForwardScope begin_forward();
  detail::OwnLoop& own_loop(std::string_view call);

  std::unique_ptr<detail::OwnLoop> own_loop_;
};

}  // namespace fulmen
