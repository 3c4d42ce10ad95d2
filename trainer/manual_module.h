#pragma once

#include <fulmen/plugins/backward_options.h>
#include <fulmen/trainer/module.h>

namespace fulmen {

namespace detail {
class ManualTraining;
}

/// The calls of manual optimization. Only `manual_step` is given one, so no hook can step.
/// Optimizers go by their number in `configure_optimizers`.
class ManualOptimization {
 public:
  ManualOptimization(const ManualOptimization&) = delete;
  ManualOptimization& operator=(const ManualOptimization&) = delete;
  ~ManualOptimization() = default;

  /// Adds the loss's gradients to those that are waiting. With `optimizer`, only that one's
  /// parameters get any: a generator's loss then leaves nothing behind in the discriminator.
  /// For two losses from one graph: `manual_backward(first, 0, {.retain_graph = true})`.
  void manual_backward(const at::Tensor& loss, std::optional<size_t> optimizer = std::nullopt,
                       const BackwardOptions& options = {});

  /// Unscales, calls `on_before_optimizer_step`, clips, steps, and drops the used gradients.
  /// Throws if there has been no `manual_backward` for this optimizer since its last step.
  StepOutcome step(size_t optimizer = 0);

  /// Drops this optimizer's waiting gradients.
  void zero_grad(size_t optimizer = 0);

 private:
  friend class detail::ManualTraining;
  explicit ManualOptimization(detail::ManualTraining& training) : training_(&training) {}

  detail::ManualTraining* training_;
};

/// A module that runs its own backward passes and steps, as a GAN does. A batch in which any
/// optimizer steps is one window: it counts once in `global_step`, and has one loss scale.
class ManualModule : public Module {
 public:
  /// In place of `training_step`; it runs inside autocast too.
  virtual void manual_step(const Batch& batch, int64_t index, ManualOptimization& optimization) = 0;

 private:
  Loss training_step(const Batch& /*batch*/, int64_t /*index*/) final {
    throw Error(
        "a ManualModule has no training_step. It trains through manual_step, under a Trainer.");
  }
};

}  // namespace fulmen
