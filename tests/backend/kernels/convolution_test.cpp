#include "support/kernels.h"

namespace fulmen::test {
namespace {

class FastConvolution : public OnFastGemm {};

Computation convolution(int64_t padding, int64_t stride = 1, int64_t dilation = 1) {
  return [=](const Tensors& in) {
    return at::conv2d(in[0], in[1], in.size() > 2 ? in[2] : at::Tensor(), stride, padding,
                      dilation);
  };
}

Tensors in_each_layout(const at::Tensor& tensor) {
  return {tensor, tensor.contiguous(at::MemoryFormat::ChannelsLast), tensor.mT().contiguous().mT()};
}

TEST_F(FastConvolution, AgreesWithLibTorchOnOddSizesAndInEveryLayout) {
  seed_everything(0);
  for (const at::Tensor& input : in_each_layout(at::randn({3, 128, 13, 31}) + 1)) {
    for (const at::Tensor& weight : in_each_layout(at::randn({136, 128, 3, 3}))) {
      const Tensors operands = {input, weight, at::randn({136})};
      for (const int64_t padding : {0, 1}) expect_fast(true, convolution(padding), operands);
      const at::Tensor usual = convolution(1)(operands);
      const at::Tensor fast = in_a_step([&] { return convolution(1)(operands); });
      EXPECT_EQ(fast.strides(), usual.strides());
    }
  }
}

TEST_F(FastConvolution, HasASecondDerivativeAndLeavesOtherKindsToLibTorch) {
  seed_everything(0);
  const Tensors operands = {at::randn({70, 6, 6, 64}).permute({0, 3, 1, 2}),
                            at::randn({64, 64, 3, 3})};
  expect_fast(
      true, [](const Tensors& in) { return convolution(1)(in).square(); }, operands,
      /*order=*/2);
  for (const Computation& other : {convolution(2), convolution(1, 2), convolution(1, 1, 2)})
    expect_fast(false, other, operands);
  expect_fast(
      false, [](const Tensors& in) { return at::conv_transpose2d(in[0], in[1], {}, 1, 1); },
      operands);
}

}  // namespace
}  // namespace fulmen::test
