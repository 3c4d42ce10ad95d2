#pragma once

#include <fulmen/backend/device/backlog.h>
#include <fulmen/plugins/step/window.h>

namespace fulmen::detail {

/// The order of a training step, which no plugin can change. Automatic optimization, manual
/// optimization and a user's own loop all do this, and a call out of order throws:
///
///     window.backward(loss, weight, {});
///     step.step_all({.hook = on_before_optimizer_step});
///     step.end([](const Step::Outcomes& outcomes) { ... });
class Step {
 public:
  using Outcomes = std::vector<StepOutcome>;

  /// What differs from one kind of loop to another.
  struct Request {
    /// Gets each optimizer's true gradients, unless they are not finite.
    std::function<void(Gradients&)> hook;
    /// Runs the window's forward and backward passes again, for an optimizer with a closure.
    std::function<void()> replay;
    /// Someone may read the true gradients after the step.
    bool keeps_gradients = false;
    /// The hooks can do without knowing how a GPU's step went.
    bool runs_ahead = false;
  };

  Step(Window& window, ManagedModel& model, PluginConnector& precision, StrategyConnector& strategy,
       OrderGuard& guard, Backlog& backlog)
      : window_(window),
        model_(model),
        precision_(precision),
        strategy_(strategy),
        guard_(guard),
        backlog_(backlog) {}

  /// Call it between each training batch's forward and backward pass, on all ranks. After a forward
  /// pass that has overflowed, it lowers a dynamic loss scale until the gradients fit, so that no
  /// steps are lost to that search, unless the window does that by itself. An undefined loss is
  /// that of a batch that is passed over.
  void fit_loss_scale(const at::Tensor& loss);

  /// Steps every optimizer, on the window's weighted mean.
  void step_all(const Request& request);
  /// The same, but it stops after the clip. `call` is for a message.
  void unscale_and_clip(std::string_view call, const Request& request);
  /// Steps one optimizer, on the sum of its gradients.
  StepOutcome step_one(size_t optimizer, const Request& request);
  /// Whether an optimizer has stepped, or skipped, since the last `end`.
  bool has_stepped() const { return !outcomes_.empty() || is_queued(); }

  /// Ends the step, for every kind of loop. Once the outcomes are known, it updates the loss scale,
  /// calls `report`, and throws if too many steps were skipped. If the step is only queued on a
  /// GPU, that part waits in the backlog.
  void end(std::function<void(const Outcomes&)> report);

  /// Does what earlier steps have left in the backlog. A GPU should have newer work by now.
  void catch_up() { backlog_.flush_behind(backlog_.added()); }

  /// Windows in which a step was skipped.
  int64_t skipped_windows() const { return skipped_windows_; }

  State state_dict() const;
  void load_state_dict(const State& state);

 private:
  /// The gradients that one call is about.
  struct Scope {
    Updates updates;
    const std::vector<NamedParameter>& parameters;
    /// Null for a plain sum.
    Accumulator* mean;
  };
  enum class Goal : uint8_t { true_gradients, new_weights };

  void run(const Scope& scope, const Request& request, Goal goal);
  Scope whole_window(std::string_view call);
  void unscale(const Scope& scope, const Request& request);
  void call_hook(Update& update, const Request& request);
  void step_optimizer(Update& update, const Request& request);
  void record(Update& update, bool is_late);
  Outcomes take_outcomes();
  void update_scale(const Outcomes& outcomes, bool had_gradients, bool is_late);
  bool is_queued() const { return model_.update(0).device_stats.has_value(); }

  Window& window_;
  ManagedModel& model_;
  PluginConnector& precision_;
  StrategyConnector& strategy_;
  OrderGuard& guard_;
  Backlog& backlog_;
  Outcomes outcomes_;
  bool has_begun_ = false;
  int64_t windows_ = 0;
  int64_t skipped_windows_ = 0;
};

}  // namespace fulmen::detail
