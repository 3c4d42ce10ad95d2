#pragma once

#include <torch/csrc/autograd/autograd.h>

namespace fulmen::detail {

/// The gradients of `inputs`, in a form that autograd can differentiate again. `plain(inputs)` must
/// give a fused kernel's result by LibTorch's operations. The kernel's backward pass calls this if
/// gradients are on, which `create_graph` has then asked for.
std::vector<at::Tensor> differentiable_gradients(std::vector<at::Tensor> inputs,
                                                 const at::Tensor& upstream, const auto& plain) {
  const c10::impl::ExcludeDispatchKeyGuard in_own_types(c10::autocast_dispatch_keyset);
  std::vector<at::Tensor> wanted;
  for (at::Tensor& input : inputs) {
    // An alias, since one input may be another, or be computed from another.
    if (input.requires_grad()) wanted.push_back(input = input.alias());
  }
  const std::vector<at::Tensor> found = torch::autograd::grad(
      {plain(inputs)}, wanted, {upstream}, /*retain_graph=*/true, /*create_graph=*/true);
  auto next = found.begin();
  for (at::Tensor& input : inputs) input = input.requires_grad() ? *next++ : at::Tensor();
  return inputs;
}

}  // namespace fulmen::detail
