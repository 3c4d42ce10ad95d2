#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// `at::scaled_dot_product_attention`, in memory that is linear in the length, with a second
/// derivative. See fast_kernels.h.
at::Tensor fast_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                          std::optional<double> scale, bool enable_gqa);

}  // namespace fulmen::detail
