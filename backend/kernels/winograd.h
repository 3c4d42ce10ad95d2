#pragma once

#include <ATen/core/Tensor.h>

// 3 x 3 convolutions with a stride of 1, by Winograd's F(2 x 2, 3 x 3): 16 multiplications for four
// results instead of 36, with about the same rounding error. The tensors are channels-last float32,
// with a multiple of kWinogradChannels channels.
namespace fulmen::detail {

constexpr int64_t kWinogradChannels = 8;

at::Tensor winograd_forward(const at::Tensor& input, const at::Tensor& weight, int64_t padding);
at::Tensor winograd_input_gradient(const at::Tensor& upstream, const at::Tensor& weight,
                                   int64_t padding);
at::Tensor winograd_weight_gradient(const at::Tensor& upstream, const at::Tensor& input,
                                    int64_t padding);

}  // namespace fulmen::detail
