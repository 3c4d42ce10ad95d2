#include "support/kernels.h"

namespace fulmen::test {
namespace {

// Enough logits for two chunks.
constexpr int64_t kClasses = 70001;

struct LinearCrossEntropy : testing::Test {
  LinearCrossEntropy() {
    seed_everything(0);
    operands = {at::randn({9, 3, 101}).permute({1, 2, 0}), at::randn({kClasses, 9}),
                at::randn({kClasses})};
    target = at::randint(kClasses, {3, 101}, at::kLong);
    target[1].narrow(0, 50, 40).fill_(-100);
  }

  Computation ours(const LinearCrossEntropyOptions& options = {}) const {
    return [options, this](const Tensors& in) {
      LinearCrossEntropyOptions all = options;
      if (in.size() > 2) all.bias = in[2];
      return linear_cross_entropy(in[0], in[1], target, all);
    };
  }
  Computation plain(const LinearCrossEntropyOptions& options = {}) const {
    return [options, this](const Tensors& in) {
      const at::Tensor logits = at::linear(in[0], in[1], in.size() > 2 ? in[2] : at::Tensor());
      return at::cross_entropy_loss(logits.transpose(1, 2), target, {}, options.reduction,
                                    options.ignore_index, options.label_smoothing);
    };
  }

  Tensors operands;
  at::Tensor target;
  // LibTorch's own product rounds a sum over the whole vocabulary more coarsely than oneDNN's.
  double slack = detail::has_fast_gemm() ? 1 : 10;
};

TEST_F(LinearCrossEntropy, AgreesWithALayerAndItsLoss) {
  expect_as_in_libtorch(ours(), {operands[0], operands[1]}, 4e-6 * slack, 1, plain());
  const LinearCrossEntropyOptions smoothed{.reduction = at::Reduction::Sum, .label_smoothing = 0.1};
  expect_as_in_libtorch(ours(smoothed), operands, 4e-6 * slack, 1, plain(smoothed));
  target = target.clamp_min(0).narrow(1, 0, 20);
  operands[0] = operands[0].narrow(1, 0, 20);
  for (const LinearCrossEntropyOptions& options :
       {LinearCrossEntropyOptions{.reduction = at::Reduction::None},
        {.ignore_index = target[0][0].item<int64_t>()}})
    expect_as_in_libtorch(ours(options), operands, 2e-5 * slack, 1, plain(options));
  expect_as_in_libtorch(ours(smoothed), operands, 2e-5 * slack, /*order=*/2, plain(smoothed));
}

TEST_F(LinearCrossEntropy, NeverHoldsAllLogits) {
  const auto largest = [&](bool fast_kernels) {
    return largest_tensor_in(
        [&] { in_a_step([&] { return derivatives_of(ours(), operands); }, fast_kernels); });
  };
  EXPECT_LT(largest(true), target.numel() * kClasses / 2);
  EXPECT_EQ(largest(false), target.numel() * kClasses);
}

TEST_F(LinearCrossEntropy, IsAsExactUnderAutocastAsLibTorch) {
  operands[0] = operands[0].contiguous();  // Or LibTorch rounds once more, before the bias.
  const Tensors wanted = derivatives_of(plain(), operands);
  for (const std::string type : {"float16", "bfloat16"}) {
    const auto results = [&](bool fast_kernels) {
      const auto scaled = [&](const Tensors& in) { return ours()(in) * 1024; };
      return in_a_step([&] { return derivatives_of(scaled, operands); }, fast_kernels,
                       {.dtype = type});
    };
    const Tensors fast = results(true);
    const Tensors usual = results(false);
    for (size_t i = 0; i < wanted.size(); ++i) {
      EXPECT_EQ(fast[i].dtype(), usual[i].dtype());
      EXPECT_LE(relative_error(fast[i] / 1024, wanted[i]),
                1.5 * relative_error(usual[i] / 1024, wanted[i]) + 1e-6)
          << type << i;
    }
  }
}

TEST_F(LinearCrossEntropy, GivesTheSameGradientsAgainFromAKeptGraph) {
  const at::Tensor weight = operands[1].requires_grad_();
  const at::Tensor loss = in_a_step([&] { return ours()(operands) * 3; });
  const at::Tensor first = torch::autograd::grad({loss}, {weight}, {}, /*retain_graph=*/true)[0];
  const at::Tensor copy = first.clone();
  EXPECT_TRUE(torch::autograd::grad({loss}, {weight})[0].equal(copy));
  EXPECT_TRUE(first.equal(copy));
}

TEST_F(LinearCrossEntropy, SharesItsWeightWithAnEmbeddingWhoseGradientStaysDense) {
  const at::Tensor tokens = at::randint(20, {3, 101}, at::kLong);
  const auto embedded = [&](const at::Tensor& weight) { return at::embedding(weight, tokens, 7); };
  const auto tied = [&](const Tensors& in) { return ours()({embedded(in[0]), in[0]}); };
  expect_as_in_libtorch(tied, {operands[1]}, 4e-6 * slack);
  in_a_step([&] {
    const at::Tensor weight = operands[1].requires_grad_();
    const at::Tensor rows = embedded(weight);
    for (const at::Tensor& loss : {ours()({rows, weight}), rows.sum()})
      EXPECT_FALSE(
          torch::autograd::grad({loss}, {weight}, {}, /*retain_graph=*/true)[0].is_sparse());
  });
}

TEST_F(LinearCrossEntropy, TreatsBadValuesAsLibTorchDoes) {
  const auto loss = [&] { return in_a_step([&] { return ours()(operands); }); };
  operands[1][7][0] = kNan;
  EXPECT_TRUE(loss().isnan().item<bool>());
  target[0][0] = kClasses;
  EXPECT_THAT(error_of<c10::Error>(loss), HasSubstr("Target 70001 is out of bounds"));
}

}  // namespace
}  // namespace fulmen::test
