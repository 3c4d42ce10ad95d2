#pragma once

#include <fulmen/plugins/step/scaled_pass.h>

namespace torch::autograd {
struct Node;
}

namespace fulmen::detail {

/// Whether the node is a custom `autograd::Function`, or the like, that nobody has vouched for.
bool needs_linearity_check(const torch::autograd::Node& node);

/// Has the node run a second time in this pass, at the true size of its gradients. If the two
/// results differ by more than that factor, the run ends.
///
/// It cannot simply be given true gradients, as a hook is: those need float32, and its kernels take
/// the type of its forward pass.
void add_linearity_check(torch::autograd::Node& node, ScaledPass& pass);

}  // namespace fulmen::detail
