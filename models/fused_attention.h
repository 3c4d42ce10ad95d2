#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// Causal self-attention, from [batch, position, 3 * width] to [batch, position, width]. The input
/// holds the queries, keys and values in turn.
///
/// On a short context, LibTorch's kernel spends its time on packing small matrices and on the
/// masked half, and the gradients have to be joined afterwards. Such cases get a kernel of our own.
at::Tensor causal_attention(const at::Tensor& packed, int64_t heads, double dropout);

}  // namespace fulmen::detail
