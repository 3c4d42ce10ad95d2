#pragma once

#include <fulmen/core/state.h>
#include <fulmen/optim/parameter_group.h>
#include <fulmen/precision/gradients.h>

namespace torch::optim {
class Optimizer;
}

// One way to reach the settings and state of fulmen's, LibTorch's and a user's optimizers.
namespace fulmen::detail {

/// Whether it is one of the classes that are known never to evaluate the loss a second time.
bool is_first_order(torch::optim::Optimizer& optimizer);
bool is_lbfgs(torch::optim::Optimizer& optimizer);

std::vector<GroupSettings> group_settings(torch::optim::Optimizer& optimizer);

/// Returns false when the optimizer has no momentum.
bool set_momentum(torch::optim::Optimizer& optimizer, size_t group, double momentum);

/// State is keyed by parameter name. Only a user's own class falls back on its `save` and `load`.
State save_optimizer(torch::optim::Optimizer& optimizer,
                     const std::vector<NamedParameter>& parameters);
void load_optimizer(torch::optim::Optimizer& optimizer,
                    const std::vector<NamedParameter>& parameters, const State& state);

}  // namespace fulmen::detail
