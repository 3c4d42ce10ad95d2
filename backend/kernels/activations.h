#pragma once

#include <ATen/core/Tensor.h>

// Activations with a faster exponential than LibTorch's. See fast_kernels.h.
namespace fulmen::detail {

at::Tensor fast_gelu(const at::Tensor& input, std::string_view approximate);
at::Tensor fast_gelu_backward(const at::Tensor& upstream, const at::Tensor& input,
                              std::string_view approximate);
at::Tensor fast_silu(const at::Tensor& input);
at::Tensor fast_silu_backward(const at::Tensor& upstream, const at::Tensor& input);

/// `silu(gate) * value`, with its derivative. It does not keep `silu(gate)` for that.
at::Tensor fast_swiglu(const at::Tensor& gate, const at::Tensor& value);

}  // namespace fulmen::detail
