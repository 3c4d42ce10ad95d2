#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// `x * cos + rotate_half(x) * sin`, as Llama embeds positions, with a result of `type`. `x` is
/// [batch, head, position, channel], and the tables broadcast to that. See fast_kernels.h.
at::Tensor rotary_embedding_as(at::ScalarType type, const at::Tensor& x, const at::Tensor& cos,
                               const at::Tensor& sin);

}  // namespace fulmen::detail
