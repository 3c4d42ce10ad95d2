#pragma once

#include <fulmen/core/state.h>
#include <fulmen/precision/gradients.h>

namespace torch::optim {
class Optimizer;
}

// Any optimizer's state, matched to its parameters by name. A class of the user's gives its own
// through Stateful, or else through LibTorch's `save` and `load`.
namespace fulmen::detail {

/// Converts between a parameter's whole state and the part that this rank keeps.
class StateShards {
 public:
  virtual ~StateShards() = default;
  /// All ranks must call it, and only rank 0's result is whole.
  virtual State gather(const at::Tensor& parameter, const State& own) const = 0;
  virtual State scatter(const at::Tensor& parameter, const State& whole) const = 0;
};

/// The options that the optimizer's own `save` writes. Take them before its first step, and pass
/// them as `first_options`: they tell a changed config from an option that changed during the run.
State archived_options(torch::optim::Optimizer& optimizer);

State save_optimizer(torch::optim::Optimizer& optimizer,
                     const std::vector<NamedParameter>& parameters, const State& first_options,
                     const StateShards& shards);
void load_optimizer(torch::optim::Optimizer& optimizer,
                    const std::vector<NamedParameter>& parameters, const State& state,
                    const State& first_options, const StateShards& shards);

}  // namespace fulmen::detail
