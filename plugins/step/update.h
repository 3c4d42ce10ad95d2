#pragma once

#include <fulmen/backend/device/transfer.h>
#include <fulmen/optim/device_step.h>
#include <fulmen/optim/step_guard.h>
#include <fulmen/plugins/step/sharding.h>
#include <fulmen/plugins/step/trained_parameters.h>
#include <fulmen/plugins/step_outcome.h>
#include <fulmen/precision/master_weights.h>
#include <fulmen/precision/scaled_gradient_guard.h>

#include <set>
#include <span>

namespace fulmen::detail {

class BuiltinOptimizer;
struct Cause;

/// The clip that follows `on_before_optimizer_step`, unless a hook does the clipping.
struct Clip {
  /// 0 for none.
  double threshold = 0;
  bool by_value = false;
};

/// Unscales, clips and steps one optimizer. It alone knows what is fused or put off: if no hook
/// reads the gradients, the optimizer's kernel applies the unscale and the clip on its way.
class Update {
 public:
  enum class Phase : uint8_t { empty, scaled, unscaled };
  struct Way {
    /// A hook is going to read the true gradients before the optimizer does.
    bool for_hook;
    /// The GPU decides whether to skip the step, and the host learns of it in `read_device_stats`.
    bool on_device;
  };
  /// For an optimizer that evaluates the loss inside its step, as LBFGS does.
  struct Closure {
    std::function<double()> loss;
    /// Takes this update up to its clip once more, at the present weights.
    std::function<void()> evaluate;
  };

  Update(const torch::nn::Module& model, const MasterWeights& masters, const Sharding& sharding,
         torch::optim::Optimizer& owner, size_t number);

  /// Multiplies the gradients by `factor`, and skips the step if they are not finite. For a hook,
  /// 16-bit parameters also show their masters, until the step.
  void unscale(double factor, double loss_scale, Way way);
  void show_gradients(const std::function<void(Gradients&)>& hook);
  void veto(std::string reason);
  /// With `at_once`, it is done in memory even if the kernel could do it.
  void clip(bool at_once);
  /// The only place where an optimizer is stepped. Does nothing else if the step is skipped.
  void step(const Closure& closure, bool keeps_gradients);
  /// Completes the outcome of a step that the device has decided. It waits for the device.
  void read_device_stats();
  /// Counts the outcome, and reports a skip.
  void record(int64_t global_step, const Cause& cause);
  /// Counts a skip that nobody asked for, once it is known what the scaler has made of it.
  void record_failure(const StepOutcome& skipped, bool scale_has_fallen);

  bool can_decide_on_device() const;
  void drop_gradients();

  State state_dict() const;
  void load_state_dict(const State& state);

  torch::optim::Optimizer* optimizer;
  /// The same, if it is one of fulmen's.
  BuiltinOptimizer* builtin;
  size_t index;
  bool may_use_closure;
  std::vector<NamedParameter> parameters;
  Clip clip_options;
  StepGuard step_guard;
  std::optional<ScaledGradientGuard> gradient_guard;

  Phase phase = Phase::empty;
  /// From an unscale on the device to `read_device_stats`. After a hook, it is of the gradients as
  /// that has left them, while `overflowed` stays as it was.
  std::optional<DeviceGradStats> device_stats;
  at::Tensor overflowed;
  StepOutcome outcome;
  int64_t applied_steps = 0;
  int64_t skipped_steps = 0;
  int64_t consecutive_skips = 0;
  /// Of the skipped steps, those with non-finite values; and of these, those that brought the loss
  /// scale down before the first step.
  int64_t failed_steps = 0;
  int64_t search_steps = 0;
  std::string last_failure = "their gradients were not finite";
  bool last_loss_was_finite = true;

 private:
  bool can_fuse() const;
  DeviceGradStats check_on_device(double unscale) const;
  bool has_pending() const {
    return !pending_.is_none() || (device_stats && device_stats->clip.defined());
  }
  void show_masters();
  void plan_clip();
  void apply_pending();
  void step_optimizer(const Closure& closure);
  void note_non_finite(size_t gradient);
  void close();

  /// The optimizer, if a GPU can skip its step.
  SkippableStep* skippable_;
  const MasterWeights& masters_;
  const Sharding& sharding_;
  PendingScale pending_;
  /// Without it, only the fused kernel can step the parameters.
  std::optional<Float32View> view_;
  bool was_shown_ = false;
  /// A hook has written to the gradients, or replaced one.
  bool was_altered_ = false;
  /// The parameters that had a gradient at the unscale.
  std::vector<size_t> with_gradient_;
  std::set<std::string> causes_told_;
  Readback findings_;
  Readback spoiled_by_hook_;
};

using Updates = std::span<const std::unique_ptr<Update>>;

}  // namespace fulmen::detail
