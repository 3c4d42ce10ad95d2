#include <ATen/ops/conv2d.h>
#include <fulmen/kernels/convolution.h>

namespace fulmen::detail {

at::Tensor channels_last_conv2d(const at::Tensor& input, const at::Tensor& weight,
                                const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                                at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  // oneDNN's strided 1 x 1 kernel corrupts memory in its backward pass when the channels do not
  // fill a vector register. Picking the pixels out first is the same convolution.
  if (weight.size(2) * weight.size(3) == 1 && stride.front() * stride.back() > 1 &&
      padding.front() + padding.back() == 0 && weight.size(1) % 16 != 0) {
    return at::conv2d(input.slice(2, 0, {}, stride.front()).slice(3, 0, {}, stride.back()), weight,
                      bias, 1, padding, dilation, groups);
  }
  return at::conv2d(input, weight, bias, stride, padding, dilation, groups);
}

}  // namespace fulmen::detail
