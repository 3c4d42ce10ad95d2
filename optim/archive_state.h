#pragma once

#include <fulmen/core/state.h>

namespace torch::optim {
class Optimizer;
}

// LibTorch's archive is a TorchScript module, and loading one runs the code in it. So an optimizer
// that knows only `save` and `load` has its archive taken apart into plain values, and put together
// again from those.
namespace fulmen::detail {

/// What `optimizer.save` writes. Throws Error for a kind of value that State cannot hold.
State archived_state(const torch::optim::Optimizer& optimizer);
/// Passes that to `optimizer.load`.
void load_archived_state(torch::optim::Optimizer& optimizer, const State& state);

}  // namespace fulmen::detail
