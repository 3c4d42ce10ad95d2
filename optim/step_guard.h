#pragma once

#include <c10/util/ScopeExit.h>
#include <fulmen/precision/scaled_gradient_guard.h>

#include <memory>
#include <optional>

namespace torch::optim {
class Optimizer;
}

namespace fulmen::detail {

/// Notices a call of an optimizer's `step()` that fulmen did not make.
///
/// It watches the optimizer and not the weights, which hooks and forward passes may change on
/// purpose. fulmen's own optimizers report such a call themselves. Any other gets a canary while
/// the guard is armed: one more parameter, which always has a gradient, so that a step moves it.
class StepGuard {
 public:
  /// What one of fulmen's optimizers shares with its guard.
  struct Status {
    bool is_armed = false;
    bool has_stepped = false;
  };

  explicit StepGuard(torch::optim::Optimizer& optimizer);
  StepGuard(const StepGuard&) = delete;
  StepGuard& operator=(const StepGuard&) = delete;
  ~StepGuard() { set_armed(false); }

  /// Returns whether it was armed.
  bool set_armed(bool armed) const;
  /// While the result lives, the optimizer may step, and holds its own parameters alone.
  [[nodiscard]] auto disarmed() const {
    return c10::make_scope_exit([this, was_armed = set_armed(false)] { set_armed(was_armed); });
  }

  /// A wrapper around another optimizer may never look at its canary. So where a class shows no
  /// sign of using its own groups, code that reads one of these gradients and changes its weight
  /// counts as a step too. Null ends that, as does disarming.
  void watch_weights(const std::vector<NamedParameter>* parameters) const;
  /// Whether the optimizer has ever stepped while the guard was armed.
  bool saw_step() const;
  /// The parameter, if `watch_weights` is what has seen the step.
  const std::string& moved_weight() const { return moved_weight_; }

 private:
  struct Canary;

  torch::optim::Optimizer* optimizer_;
  std::shared_ptr<Status> status_ = std::make_shared<Status>();
  bool is_users_class_ = false;
  mutable std::string moved_weight_;
  mutable const std::vector<NamedParameter>* watched_ = nullptr;
  mutable std::optional<ScaledGradientGuard> weight_watch_;
  at::Tensor parameter_;
  /// Owned by `parameter_`, if there is one.
  Canary* canary_ = nullptr;
};

}  // namespace fulmen::detail
