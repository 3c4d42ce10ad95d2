#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// `at::gelu`, in its exact form or with tanh, by a faster kernel where the tensor suits one. Only
/// a matrix product may use the result, since its gradient is overwritten.
at::Tensor fused_gelu(const at::Tensor& input, bool with_tanh);

}  // namespace fulmen::detail
