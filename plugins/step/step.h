#pragma once

#include <fulmen/plugins/backward_options.h>
#include <fulmen/plugins/precision_plugin.h>
#include <fulmen/plugins/step/backward_guard.h>
#include <fulmen/plugins/step/strategy_connector.h>

namespace fulmen::detail {

/// The order of a training step, which no plugin can change. `run` is that order, and automatic
/// optimization, manual optimization and a user's own loop all go through it.
///
/// A window is the batches that make one step. A call out of order throws.
class Step {
 public:
  using Hook = std::function<void(Gradients&)>;
  /// Who it was, if an optimizer steps during `backward`.
  static constexpr std::string_view kBackwardHook = "a tensor's hook in the backward pass";

  enum class Mode : uint8_t {
    /// One backward pass feeds every optimizer, and all step at the window's end.
    automatic,
    /// The same, in a loop that cannot be replayed.
    own_loop,
    /// The module says which optimizer steps when.
    manual,
  };

  /// What a batch is to its window.
  struct Part {
    /// See Accumulator.
    double share = 1;
    /// It is the last, and no hook will alter its gradients: they may go to the other ranks at
    /// once.
    bool may_be_sent = false;
    BackwardOptions graph;
    /// The ranks' passes feed one another, so each must run its own, even at a weight of 0.
    bool is_shared = false;
  };

  /// The plugin serves this step alone while it lives, and starts afresh.
  Step(PrecisionPlugin& precision, std::shared_ptr<Strategy> chosen, Group& group);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

  /// Has the plugin convert the model, which must be attached by now.
  void convert_module(torch::nn::Module& module);
  void set_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers, Mode mode,
                      Kernels kernels);
  void clear_optimizers();

  ForwardScope enter_forward(c10::Device device);
  /// What else that is to enter, after the plugin.
  void extend_forward(std::function<void(ForwardScope&)> enter) { enter_more_ = std::move(enter); }

  // Automatic optimization, and a user's own loop.
  /// Drops the last window's gradients, unless a window is open already.
  void open_window();
  /// An undefined loss or a weight of 0 passes the batch over.
  void backward(const at::Tensor& loss, double weight, const Part& part);
  /// Goes as far as the clip. `call` is for a message.
  void with_gradients(std::string_view call, const Hook& hook);
  /// Steps every optimizer, and ends the window. `replay` runs its forward and backward passes
  /// again, for an optimizer with a closure.
  void step(const Hook& hook, const std::function<void()>& replay);

  // Manual optimization. Gradients add up until their optimizer steps or drops them.
  /// `share` is this rank's part of the batch.
  void manual_backward(const at::Tensor& loss, std::optional<size_t> only_for, double share,
                       const BackwardOptions& options);
  void zero_grad(size_t optimizer);
  /// A skipped step leaves its true gradients to be looked at; the caller then drops them.
  StepOutcome manual_step(size_t optimizer, const Hook& hook);
  /// Returns false, and does nothing, if no optimizer has stepped since the last call.
  bool end_window();

  /// Updates the loss scale, once for all the steps of the window that has ended. If they are only
  /// queued on a device, the next backward pass may come before this.
  std::vector<StepOutcome> take_outcomes();
  bool is_queued() const { return updates_.front()->verdict.has_value(); }

  /// Watches scaled gradients closely enough for a hook that is about to read them, or as usual.
  void watch_gradients(bool for_hook);

  bool window_is_open() const { return window_is_open_; }
  /// Windows in which a step was skipped.
  int64_t skipped_windows() const { return skipped_windows_; }
  Scaling& scaling() const { return plugin.scaling(); }
  Updates updates() const { return updates_; }
  /// Throws when there is no such optimizer.
  Update& update(size_t optimizer) const;

  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  // First, since the parts below refer to them.
  std::vector<std::unique_ptr<Update>> updates_;
  DeviceChecks checks_;

 public:
  PrecisionPlugin& plugin;
  ErrorContext errors;
  OrderGuard guard{updates_, errors};
  ManagedModel model;
  StrategyConnector strategy;
  bool fast_kernels = true;
  /// Whether the hooks can do without knowing how a GPU's step went.
  bool runs_ahead = false;

 private:
  enum class Goal : uint8_t { true_gradients, new_weights };

  void run(Updates updates, const Hook& hook, Goal goal, const std::function<void()>& replay = {});
  void unscale(Updates updates, bool for_hook);
  void call_hook(Update& update, const Hook& hook);
  void step_optimizer(Update& update, const Hook& hook, const std::function<void()>& replay);
  BackwardGuard guard_backward(const at::Tensor& loss);
  void run_backward(const at::Tensor& loss, double factor, const std::vector<at::Tensor>& only_for,
                    const BackwardOptions& options);
  void refresh_parameters();
  void arm_guards();
  void refuse_inside_hook(std::string_view call) const;
  void require_gradients(std::string_view call);

  std::function<void(ForwardScope&)> enter_more_;
  Mode mode_ = Mode::automatic;
  Accumulator accumulator_;
  bool window_is_open_ = false;
  bool in_hook_ = false;
  std::vector<StepOutcome> outcomes_;
  bool ended_with_gradients_ = false;
  int64_t backward_passes_ = 0;
  bool follows_overflow_ = false;
  int64_t windows_ = 0;
  int64_t skipped_windows_ = 0;
};

}  // namespace fulmen::detail
