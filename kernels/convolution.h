#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// `at::conv2d`, for operands that may be channels-last: the layout that oneDNN uses without a
/// copy.
at::Tensor channels_last_conv2d(const at::Tensor& input, const at::Tensor& weight,
                                const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                                at::IntArrayRef padding, at::IntArrayRef dilation = 1,
                                int64_t groups = 1);

}  // namespace fulmen::detail
