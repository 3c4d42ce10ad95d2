#include <ATen/ops/conv2d.h>
#include <fulmen/backend/kernels/convolution.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/gemm.h>
#include <fulmen/backend/kernels/winograd.h>

#include <cmath>

namespace fulmen::detail {
namespace {

constexpr auto kChannelsLast = at::MemoryFormat::ChannelsLast;

// As LibTorch chooses it.
at::MemoryFormat layout_of_results(const at::Tensor& input, const at::Tensor& weight) {
  return weight.suggest_memory_format() == kChannelsLast ? kChannelsLast
                                                         : input.suggest_memory_format();
}

bool suits_winograd(const at::Tensor& input, const at::Tensor& weight, const PerDimension& stride,
                    const PerDimension& padding, const PerDimension& dilation, bool transposed,
                    int64_t groups) {
  // With fewer, the transforms cost what the products save. Another layout adds copies.
  const int64_t fewest_channels = layout_of_results(input, weight) == kChannelsLast ? 64 : 128;
  constexpr int64_t kFewestPixels = 768;
  constexpr int64_t kShortestSide = 6;
  const auto all_are = [](const PerDimension& sizes, int64_t value) {
    return sizes == PerDimension{value} || sizes == PerDimension{value, value};
  };
  const auto are_enough = [&](int64_t channels) {
    return channels >= fewest_channels && channels % kWinogradChannels == 0;
  };
  return is_plain_float32(input) && is_plain_float32(weight) && input.dim() == 4 &&
         are_enough(input.size(1)) && weight.dim() == 4 && are_enough(weight.size(0)) &&
         weight.sizes().slice(1).equals({input.size(1), 3, 3}) &&
         input.numel() / input.size(1) >= kFewestPixels &&
         std::min(input.size(2), input.size(3)) >= kShortestSide && all_are(stride, 1) &&
         all_are(dilation, 1) && (all_are(padding, 0) || all_are(padding, 1)) && !transposed &&
         groups == 1 && has_fast_gemm();
}

// Winograd's sums of pixels may overflow, or make NaN of an infinity, where a plain convolution
// does not. LibTorch then does the work again.
bool is_overflown(const at::Tensor& result) {
  return result.defined() && !std::isfinite(result.sum().item<float>());
}

}  // namespace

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

at::Tensor fast_convolution(const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, const PerDimension& stride,
                            const PerDimension& padding, const PerDimension& dilation,
                            bool transposed, const PerDimension& /*output_padding*/,
                            int64_t groups) {
  const bool has_bias = bias && bias->defined();
  if (!suits_winograd(input, weight, stride, padding, dilation, transposed, groups) ||
      (has_bias && (!is_plain_float32(*bias) || !bias->sizes().equals({weight.size(0)}))))
    return {};
  const at::Tensor output = winograd_forward(input.contiguous(kChannelsLast),
                                             weight.contiguous(kChannelsLast), padding.front());
  if (is_overflown(output)) return {};
  if (has_bias) output.add_(bias->view({-1, 1, 1}));
  return output.contiguous(layout_of_results(input, weight));
}

std::vector<at::Tensor> fast_convolution_backward(
    const at::Tensor& upstream, const at::Tensor& input, const at::Tensor& weight,
    const std::optional<PerDimension>& /*bias_sizes*/, const PerDimension& stride,
    const PerDimension& padding, const PerDimension& dilation, bool transposed,
    const PerDimension& /*output_padding*/, int64_t groups, std::array<bool, 3> is_wanted) {
  if (!suits_winograd(input, weight, stride, padding, dilation, transposed, groups) ||
      !is_plain_float32(upstream) ||
      !upstream.sizes().equals({input.size(0), weight.size(0), input.size(2) + 2 * padding[0] - 2,
                                input.size(3) + 2 * padding[0] - 2}))
    return {};
  const at::Tensor arriving = upstream.contiguous(kChannelsLast);
  std::vector<at::Tensor> gradients(3);
  if (is_wanted[0]) {
    gradients[0] = winograd_input_gradient(arriving, weight.contiguous(kChannelsLast), padding[0])
                       .contiguous(layout_of_results(input, weight));
  }
  if (is_wanted[1])
    gradients[1] = winograd_weight_gradient(arriving, input.contiguous(kChannelsLast), padding[0]);
  if (is_overflown(gradients[0]) || is_overflown(gradients[1])) return {};
  if (is_wanted[2]) gradients[2] = upstream.sum({0, 2, 3});
  return gradients;
}

}  // namespace fulmen::detail
