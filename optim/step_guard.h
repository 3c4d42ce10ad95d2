#pragma once

#include <c10/util/ScopeExit.h>
#include <fulmen/optim/step_trap.h>

#include <memory>
#include <optional>

namespace fulmen::detail {

/// Notices a call of an optimizer's `step()` that fulmen did not make.
///
/// It watches the optimizer and not the weights, which hooks and forward passes may change on
/// purpose. fulmen's own optimizers report such a call themselves. Any other gets a StepTrap while
/// the guard is armed. A compiler that knows an object's class calls past that, so such an
/// optimizer also gets a canary: one more parameter, which always has a gradient, so that a step
/// moves it.
class StepGuard {
 public:
  /// What one of fulmen's optimizers shares with its guard.
  struct Status {
    bool is_armed = false;
    bool has_stepped = false;
  };

  /// In a user's own loop the optimizer may be a local variable, whose class the compiler knows.
  StepGuard(torch::optim::Optimizer& optimizer, bool in_own_loop);
  StepGuard(const StepGuard&) = delete;
  StepGuard& operator=(const StepGuard&) = delete;
  ~StepGuard() { set_armed(false); }

  /// Returns whether it was armed.
  bool set_armed(bool armed) const;
  /// While the result lives, the optimizer may step, and holds its own parameters alone.
  [[nodiscard]] auto disarmed() const {
    return c10::make_scope_exit([this, was_armed = set_armed(false)] { set_armed(was_armed); });
  }

  /// Whether the optimizer has ever stepped while the guard was armed.
  bool saw_step() const;

 private:
  struct Canary;

  torch::optim::Optimizer* optimizer_;
  std::shared_ptr<Status> status_ = std::make_shared<Status>();
  bool has_trap_ = false;
  mutable std::optional<StepTrap> trap_;
  at::Tensor parameter_;
  /// Owned by `parameter_`, if there is one.
  Canary* canary_ = nullptr;
};

}  // namespace fulmen::detail
