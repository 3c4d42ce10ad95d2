#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// `at::conv2d`, for operands that may be channels-last: the layout that oneDNN uses without a
/// copy.
at::Tensor channels_last_conv2d(const at::Tensor& input, const at::Tensor& weight,
                                const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                                at::IntArrayRef padding, at::IntArrayRef dilation = 1,
                                int64_t groups = 1);

// Large 3 x 3 convolutions in float32, with fewer multiplications. See fast_kernels.h.
using PerDimension = std::vector<int64_t>;
at::Tensor fast_convolution(const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const PerDimension& stride,
                            const PerDimension& padding, const PerDimension& dilation,
                            bool transposed, const PerDimension& output_padding, int64_t groups);
/// The gradients of the input, the weight and the bias, or none.
std::vector<at::Tensor> fast_convolution_backward(
    const at::Tensor& upstream, const at::Tensor& input, const at::Tensor& weight,
    const std::optional<PerDimension>& bias_sizes, const PerDimension& stride,
    const PerDimension& padding, const PerDimension& dilation, bool transposed,
    const PerDimension& output_padding, int64_t groups, std::array<bool, 3> is_wanted);

}  // namespace fulmen::detail
