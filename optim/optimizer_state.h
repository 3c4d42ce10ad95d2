#pragma once

#include <fulmen/core/state.h>
#include <fulmen/precision/gradients.h>

namespace torch::optim {
class Optimizer;
}

// Any optimizer's state, matched to its parameters by name. A class of the user's gives its own
// through Stateful, or else through LibTorch's `save` and `load`.
namespace fulmen::detail {

/// The options that such a `save` includes. Take them while the optimizer is new, and pass them
/// below: they tell a changed config from an option that the optimizer has moved.
State archived_options(torch::optim::Optimizer& optimizer);

State save_optimizer(torch::optim::Optimizer& optimizer,
                     const std::vector<NamedParameter>& parameters, const State& first_options);
void load_optimizer(torch::optim::Optimizer& optimizer,
                    const std::vector<NamedParameter>& parameters, const State& state,
                    const State& first_options);

}  // namespace fulmen::detail
