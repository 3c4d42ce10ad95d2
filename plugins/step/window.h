#pragma once

#include <fulmen/plugins/backward_options.h>
#include <fulmen/plugins/step/backward_guard.h>
#include <fulmen/plugins/step/plugin_connector.h>
#include <fulmen/plugins/step/strategy_connector.h>

namespace fulmen::detail {

/// The backward passes that make one step. Their gradients are multiplied by the loss scale.
class Window {
 public:
  /// What a batch is to its window.
  struct Part {
    /// See Accumulator.
    double share = 1;
    /// It is the last, and no hook will alter its gradients, so they may go to the other ranks
    /// while the pass is still running.
    bool may_be_sent = false;
    BackwardOptions graph;
    /// The ranks' passes feed one another, so each must run its own, even at a weight of 0.
    bool is_shared = false;
  };

  Window(ManagedModel& model, PluginConnector& precision, StrategyConnector& strategy,
         OrderGuard& guard)
      : model_(model), precision_(precision), strategy_(strategy), guard_(guard) {}

  /// Call it before each training forward pass. The window's first takes a copy of the buffers.
  void before_forward() { model_.save_buffers(); }
  /// Drops the last step's gradients, unless this window has begun already.
  void open();
  /// Adds a batch to the weighted mean. An undefined loss or a weight of 0 passes it over.
  void backward(const at::Tensor& loss, double weight, const Part& part);
  /// Adds the gradients of `share` times the loss to those that are there, for one optimizer or
  /// all.
  void add_gradients(const at::Tensor& loss, std::optional<size_t> only_for, double share,
                     const BackwardOptions& options);
  /// Whether a backward pass that overflows is repeated at a lower scale. A model with float32
  /// layers needs all of float16's range, so its scale can keep no margin. A GPU would have to wait
  /// for each pass, and ranks for one another.
  bool retries(c10::Device device) const;
  /// Whether the gradients of `factor` times the loss are not finite. It keeps none of them.
  bool would_overflow(const at::Tensor& loss, double factor);
  void zero_grad(size_t optimizer);
  /// Moves the gradients that are still waiting for their step to a new loss scale.
  void rescale(double factor);
  /// With `for_hook`, closely enough for a hook that is about to read them.
  void watch_gradients(bool for_hook);
  void close() { is_open_ = false; }
  void note_overflow(bool overflowed) { follows_overflow_ = overflowed; }

  bool is_open() const { return is_open_; }
  /// False once they have been stepped on, even if that step has failed.
  bool has_new_gradients() const;
  bool has_scaled_gradients() const { return is_open_ && model_.has_scaled_gradients(); }
  bool is_scaled() const { return precision_.scaling().is_active(); }
  Accumulator& accumulator() { return accumulator_; }

  State state_dict() const;
  /// After the optimizers' Updates have theirs.
  void load_state_dict(const State& state);

 private:
  /// `add_to_window` gives the loss's factor.
  void run_pass(const at::Tensor& loss, c10::function_ref<double()> add_to_window,
                const std::vector<at::Tensor>& only_for, const BackwardOptions& options,
                bool may_be_sent);
  ForwardScope enter_backward(c10::Device device) const;
  BackwardGuard guard_backward(const at::Tensor& loss);
  void run_backward(const at::Tensor& loss, double factor, const std::vector<at::Tensor>& only_for,
                    const BackwardOptions& options);

  ManagedModel& model_;
  PluginConnector& precision_;
  StrategyConnector& strategy_;
  OrderGuard& guard_;
  Accumulator accumulator_;
  bool is_open_ = false;
  bool follows_overflow_ = false;
  int64_t backward_passes_ = 0;
};

}  // namespace fulmen::detail
