#pragma once

#include <fulmen/core/state.h>
#include <fulmen/optim/parameter_group.h>
#include <torch/optim/optimizer.h>

// What an optimizer of your own can add to `torch::optim::Optimizer`, to be treated as fulmen's
// are.
namespace fulmen {

/// For an optimizer that steps each parameter from its own gradient and state alone, and has no use
/// for a closure. Checkpoints then hold its state by parameter name, and `zero` shares it out.
class PerParameterState {
 public:
  virtual ~PerParameterState() = default;

  /// Empty for a parameter that has not been stepped.
  virtual State state_of(const at::Tensor& parameter) const = 0;
  /// Copy the tensors: they may be on another device, or of another type.
  virtual void load_state_of(const at::Tensor& parameter, const State& state) = 0;
};

/// A group's options, of which schedules can also set the momentum, and monitors log it.
class GroupOptions : public torch::optim::OptimizerOptions {
 public:
  virtual GroupSettings settings() const = 0;
  virtual void set_momentum(double momentum) = 0;
};

}  // namespace fulmen
