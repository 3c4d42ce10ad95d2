#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/backend/forward_scope.h>

namespace torch::autograd {
struct AutogradContext;
}

namespace fulmen {
namespace detail {
ForwardScope enter_custom_forward(torch::autograd::AutogradContext* context,
                                  std::optional<at::ScalarType> type,
                                  const std::vector<at::Tensor*>& inputs);
}  // namespace detail

/// Python's `torch.amp.custom_fwd`. Keep the result until the function's `forward` ends, and start
/// its `backward` with `custom_bwd`.
inline ForwardScope custom_fwd(torch::autograd::AutogradContext* context) {
  return detail::enter_custom_forward(context, std::nullopt, {});
}

/// The same with `cast_inputs`: in a 16-bit forward pass, it converts those of the inputs that are
/// floating-point to `type`, and turns autocast off for both passes.
ForwardScope custom_fwd(torch::autograd::AutogradContext* context, at::ScalarType type,
                        std::same_as<at::Tensor> auto&... inputs) {
  return detail::enter_custom_forward(context, type, {&inputs...});
}

/// Python's `torch.amp.custom_bwd`: while the result lives, operations compute in the types that
/// they did in `forward`.
ForwardScope custom_bwd(torch::autograd::AutogradContext* context);

}  // namespace fulmen
