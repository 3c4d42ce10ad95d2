#include <fulmen/plugins/native_amp.h>
#include <torch/nn/modules/conv.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

at::ScalarType product_type() { return at::mm(at::ones({1, 1}), at::ones({1, 1})).scalar_type(); }

TEST(AutocastGuard, NestsAndRestores) {
  {
    const AutocastGuard half(at::kCPU, at::kHalf);
    {
      const AutocastGuard brain(at::kCPU, at::kBFloat16);
      EXPECT_EQ(product_type(), at::kBFloat16);
      const AutocastGuard off(at::kCPU, std::nullopt);
      EXPECT_EQ(product_type(), at::kFloat);
    }
    EXPECT_EQ(product_type(), at::kHalf);
  }
  EXPECT_EQ(product_type(), at::kFloat);
}

TEST(Autocast, LetsAConvolutionLearnEvenAfterANoGradPass) {
  const auto last_loss = [](const std::string& precision) {
    seed_everything(0);
    Probe probe;
    auto conv = probe.register_module("conv", torch::nn::Conv2d(2, 2, 3));
    const at::Tensor images = at::randn({8, 2, 6, 6});
    probe.optimizers = [&] {
      return std::make_unique<SGD>(probe.parameters(), SGDOptions{.lr = 0.05});
    };
    probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
      const at::Tensor x = images.to(conv->weight.scalar_type());
      {
        const at::NoGradGuard no_grad;
        conv->forward(x);
      }
      const at::Tensor loss = at::mse_loss(conv->forward(x), x.narrow(2, 1, 4).narrow(3, 1, 4));
      probe.log("loss", loss);
      return loss;
    };
    return fit(probe, gradients_of(std::vector(30, 0.0)),
               {.precision = precision, .amp = {.init_scale = 1024}})
        .at("loss");
  };
  const double full = last_loss("32-true");
  EXPECT_LT(full, 0.15);
  for (const std::string& precision : precisions()) {
    EXPECT_NEAR(last_loss(precision), full, (precision.starts_with("bf16") ? 0.05 : 0.01) * full)
        << precision;
  }
}

using Tensors = std::vector<at::Tensor>;

// The result and each input's gradient, computed in `type` inside a guard.
Tensors results_in(at::ScalarType type, const Tensors& inputs,
                   const std::function<at::Tensor(const Tensors&)>& operation) {
  const AutocastGuard widening(at::kCPU, at::kHalf);
  const AutocastGuard no_casts(at::kCPU, std::nullopt);
  Tensors leaves;
  for (const at::Tensor& input : inputs) leaves.push_back(input.to(type).requires_grad_());
  Tensors results = {operation(leaves)};
  results.front().sum().backward();
  for (const at::Tensor& leaf : leaves) results.push_back(leaf.grad());
  return results;
}

TEST(Widening, GivesTheRoundedFloat32Result) {
  seed_everything(0);
  const auto half = [](at::IntArrayRef shape) { return at::randn(shape).to(at::kHalf); };
  const auto expect_rounded = [](const Tensors& inputs,
                                 const std::function<at::Tensor(const Tensors&)>& operation,
                                 size_t exact) {
    const Tensors wide = results_in(at::kFloat, inputs, operation);
    const Tensors narrow = results_in(at::kHalf, inputs, operation);
    for (size_t index = 0; index < wide.size(); ++index) {
      ASSERT_EQ(narrow[index].scalar_type(), at::kHalf);
      EXPECT_TRUE(index < exact
                      ? narrow[index].equal(wide[index].to(at::kHalf))
                      : at::allclose(narrow[index].to(at::kFloat), wide[index], 1e-2, 1e-2))
          << "result " << index << " of an operation on " << inputs.front().sizes();
    }
  };
  expect_rounded(
      {half({40, 300}), half({300, 50})}, [](const Tensors& t) { return at::mm(t[0], t[1]); }, 1);
  expect_rounded(
      {half({50}), half({40, 300}), half({300, 50})},
      [](const Tensors& t) { return at::addmm(t[0], t[1], t[2]); }, 1);
  expect_rounded(
      {half({3, 40, 300}), half({3, 300, 50})},
      [](const Tensors& t) { return at::bmm(t[0], t[1]); }, 1);
  expect_rounded(
      {half({2, 8, 9, 9}), half({4, 8, 3, 3}), half({4})},
      [](const Tensors& t) { return at::conv2d(t[0], t[1], t[2]); }, 4);
  expect_rounded(
      {half({2, 2, 24, 16}), half({2, 2, 24, 16}), half({2, 2, 24, 16})},
      [](const Tensors& t) {
        return at::scaled_dot_product_attention(t[0], t[1], t[2], {}, 0, true);
      },
      1);
}

TEST(Widening, StillOverflowsAsFloat16Does) {
  const AutocastGuard guard(at::kCPU, at::kHalf);
  EXPECT_TRUE(at::mm(at::full({1, 1}, 300.0), at::full({1, 1}, 300.0)).isinf().item<bool>());
}

TEST(Widening, IsInertOutsideAGuard) {
  seed_everything(0);
  const at::Tensor x = at::randn({2, 2, 24, 16}).to(at::kHalf);
  const at::Tensor wide = x.to(at::kFloat);
  const auto attend = [](const at::Tensor& t) {
    return at::scaled_dot_product_attention(t, t, t).to(at::kHalf);
  };
  const NativeAmp installs_the_kernels;
  // LibTorch's own float16 attention rounds on the way, so it differs in the last bits.
  EXPECT_FALSE(attend(x).equal(attend(wide)));
}

// One precision for each type that gradients are measured in.
class LargeNorm : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(In, LargeNorm, testing::Values("16-mixed", "bf16-true", "64-true"));

TEST_P(LargeNorm, OfAHundredMillionValuesMatchesADoubleSum) {
  seed_everything(0);
  Probe large(100'000'000);
  // Values that every type holds exactly.
  const at::Tensor gradient = at::randn_like(large.w).to(at::kBFloat16);
  large.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return at::dot(large.w, gradient.to(large.w.scalar_type()));
  };
  double squares = 0;
  for (const at::Tensor& part : gradient.chunk(100))
    squares += part.to(at::kDouble).square().sum().item<double>();
  EXPECT_NEAR(fit(large, gradients_of({0}), tuned()).at("grad_norm") / std::sqrt(squares), 1, 1e-6);
}

TEST(GradientNorm, CoversEveryTypeAndLayout) {
  Probe probe(0);
  const Tensors odd = {at::zeros({2, 3, 2, 2}).contiguous(at::MemoryFormat::ChannelsLast),
                       at::zeros({5, 3}).t(), at::zeros({16385}), at::zeros({7}, at::kDouble),
                       at::zeros({2}, at::kComplexFloat)};
  for (const at::Tensor& tensor : odd)
    probe.register_parameter("p" + std::to_string(tensor.numel()), tensor);
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    at::Tensor loss = probe.w.sum();
    for (const at::Tensor& tensor : odd) loss = loss + at::real(tensor).sum();
    return loss;
  };
  const double norm =
      fit(probe, gradients_of({0}), {.precision = "16-mixed", .gradient_clip_val = 1})
          .at("grad_norm");
  EXPECT_NEAR(norm, std::sqrt(24 + 15 + 16385 + 7 + 2), 1e-9);
  for (const at::Tensor& tensor : odd)
    EXPECT_NEAR(at::real(tensor).max().item<double>(), -1 / norm, 1e-8);
}

}  // namespace
}  // namespace fulmen::test
