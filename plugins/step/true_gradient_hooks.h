#pragma once

#include <fulmen/plugins/step/scaled_pass.h>

namespace fulmen::detail {

/// Where a hook is registered.
struct HookPlace {
  c10::Device device;
  /// Set if that is a parameter, or its node. The hook may then use its `grad()` too.
  at::Tensor parameter;
};

/// Each wraps a hook of the user's, so that it gets true gradients and its result is scaled again.
void give_true_gradients(std::unique_ptr<torch::autograd::FunctionPreHook>& hook,
                         const HookPlace& place, ScaledPass& pass);
void give_true_gradients(std::unique_ptr<torch::autograd::FunctionPostHook>& hook,
                         const HookPlace& place, ScaledPass& pass);
void give_true_gradients(std::unique_ptr<torch::autograd::PostAccumulateGradHook>& hook,
                         const HookPlace& place, ScaledPass& pass);

/// The first hook of a leaf that is no parameter, and whose gradient no step would unscale.
std::unique_ptr<torch::autograd::FunctionPreHook> make_unscaling_hook(ScaledPass& pass);

}  // namespace fulmen::detail
