#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// What LoRA adds to a linear layer: `scaling * linear(linear(input, a), b)`.
struct LowRankUpdate {
  at::Tensor a, b;
  double scaling = 1;
  /// If it is not the layer's own input, as after dropout.
  at::Tensor input;
};

/// `at::linear`, in float32 or bfloat16 and under autocast too, with the update in the same sums.
/// It keeps no copy of a frozen weight for the backward pass, and no input that only a frozen
/// weight's gradient would need or that can be rederived. `bias` may be undefined. See
/// fast_kernels.h.
at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                       const LowRankUpdate& update = {});

/// The same for a layer that LoRA and fp8 leave alone, if it is large enough to gain.
at::Tensor linear_if_faster(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias);

}  // namespace fulmen::detail
