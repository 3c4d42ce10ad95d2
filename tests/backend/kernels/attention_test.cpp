#include "support/kernels.h"

namespace fulmen::test {
namespace {

struct Heads {
  int64_t queries, keys;
  int64_t shared = 6, channels = 9, value_channels = 9;

  // Positions before heads in memory, as a transformer has them.
  Tensors operands(at::ScalarType type = at::kFloat) const {
    const auto random = [&](int64_t length, int64_t heads, int64_t width) {
      return at::randn({2, length, heads, width}).to(type).transpose(1, 2);
    };
    return {random(queries, 6, channels), random(keys, shared, channels),
            random(keys, shared, value_channels)};
  }
};

Computation attention(const at::Tensor& mask = {}, bool is_causal = false, double dropout = 0) {
  return [=](const Tensors& in) {
    std::optional<at::Tensor> given;
    if (mask.defined()) given = mask.is_floating_point() ? mask.to(in[0].dtype()) : mask;
    at::manual_seed(3);
    return at::scaled_dot_product_attention(in[0], in[1], in[2], given, dropout, is_causal, 0.4,
                                            /*enable_gqa=*/true);
  };
}

TEST(FastAttention, AgreesWithLibTorchAtAnyLengthAndWithGroupedHeads) {
  seed_everything(0);
  for (const Heads& heads :
       {Heads{1, 1}, {1, 70}, {33, 5}, {65, 65, 2}, {257, 301, 1, 16, 5}, {321, 259}}) {
    for (const bool is_causal : {false, true}) {
      expect_as_in_libtorch(attention({}, is_causal), heads.operands());
      expect_as_in_libtorch(attention({}, is_causal), heads.operands(at::kHalf), 1e-3);
      expect_as_in_libtorch(attention({}, is_causal), heads.operands(at::kBFloat16), 1e-2);
    }
  }
}

TEST(FastAttention, AgreesWithLibTorchUnderMasks) {
  seed_everything(0);
  const at::Tensor window = at::ones({150, 150}, at::kBool).tril().triu(-20);
  const at::Tensor padding = at::arange(150).lt(at::tensor({150, 37}).view({2, 1, 1, 1}));
  // Some queries, and a whole block of them, see no key.
  const at::Tensor with_blind_rows = at::rand({6, 150, 150}).lt(0.3);
  with_blind_rows.narrow(1, 60, 75).fill_(false);
  for (const at::Tensor& mask :
       {window, window.t(), padding, with_blind_rows, at::randn({2, 1, 150, 150}),
        at::randn({150, 150}).masked_fill(window.logical_not(), -HUGE_VAL), at::randn({150, 1})})
    expect_as_in_libtorch(attention(mask), Heads{150, 150, 3}.operands());
}

TEST(FastAttention, AgreesWithLibTorchOnPackedRowsAndNeverReadsAcrossThem) {
  seed_everything(0);
  const at::Tensor rows =
      at::repeat_interleave(at::tensor({70, 1, 3, 40, 9, 27, 20, 20, 20, 20, 20, 50}));
  const at::Tensor packed = rows.view({2, 1, 150, 1}).eq(rows.view({2, 1, 1, 150}));
  for (const at::Tensor& mask : {packed, packed.tril(), packed.tril().triu(-5), packed.tril(-1)}) {
    for (const int64_t shared : {1, 3, 6})
      expect_as_in_libtorch(attention(mask), Heads{150, 150, shared}.operands());
  }
  const Tensors in = Heads{150, 150}.operands();
  in[2].narrow(2, 0, 70).select(0, 0).fill_(NAN);
  const at::Tensor result = in_a_step([&] { return attention(packed.tril())(in); });
  EXPECT_TRUE(result.select(0, 0).narrow(1, 74, 76).isfinite().all().item<bool>());
}

TEST(FastAttention, AgreesWithLibTorchUnderAMaskInALongContextOfBfloat16) {
  seed_everything(0);
  const at::Tensor window = at::ones({271, 271}, at::kBool).tril().triu(-40);
  window.narrow(0, 60, 75).fill_(false);
  expect_as_in_libtorch(attention(window), Heads{271, 271, 2}.operands(at::kBFloat16), 1e-2);
}

TEST(FastAttention, GivesAMaskItsGradient) {
  seed_everything(0);
  Tensors operands = Heads{20, 20}.operands();
  operands.push_back(at::randn({6, 20, 20}));
  expect_as_in_libtorch([](const Tensors& in) { return attention(in[3])(in); }, operands);
}

TEST(FastAttention, LaysItsResultOutAsLibTorchDoes) {
  const Tensors packed = at::randn({2, 7, 3, 6, 4}).permute({2, 0, 3, 1, 4}).unbind();
  const Tensors plain = at::randn({3, 2, 6, 7, 4}).unbind();
  for (const Tensors& in :
       {packed, plain, Heads{7, 7, 2}.operands(), Heads{7, 7, 6, 4, 5}.operands()})
    EXPECT_EQ(in_a_step([&] { return attention()(in); }).strides(), attention()(in).strides());
}

TEST(FastAttention, HasASecondDerivativeAlsoIfOneTensorIsAllThreeOperands) {
  seed_everything(0);
  const auto written_out = [](const Tensors& in) {
    const at::Tensor hidden = at::ones({35, 35}, at::kBool).triu(1);
    return (in[0].matmul(in[1].mT()) * 0.4)
        .masked_fill(hidden, -HUGE_VAL)
        .softmax(-1)
        .matmul(in[2]);
  };
  const Tensors operands = Heads{35, 35}.operands();
  expect_as_in_libtorch(attention({}, true), operands, 4e-6, 2, written_out);
  expect_as_in_libtorch(
      [](const Tensors& in) { return attention({}, true)({in[0], in[0], in[0]}); }, {operands[0]},
      4e-6, 2, [&](const Tensors& in) { return written_out({in[0], in[0], in[0]}); });
}

TEST(FastAttention, DropsWhatLibTorchDropsInAShortContext) {
  const Tensors operands = Heads{40, 40}.operands();
  const Computation dropping = attention({}, true, 0.3);
  EXPECT_TRUE(in_a_step([&] { return dropping(operands); }).allclose(dropping(operands), 0, 1e-5));
}

TEST(FastAttention, DropsTheSameWeightsInBothPassesOfALongContext) {
  seed_everything(0);
  const Tensors operands = Heads{300, 300}.operands();
  const Computation dropping = attention({}, false, 0.25);
  // With these values, the result is the weights.
  const at::Tensor identity = at::eye(300).expand({2, 6, 300, 300});
  const at::Tensor kept = in_a_step([&] { return dropping({operands[0], operands[1], identity}); })
                              .ne(0)
                              .to(at::kDouble);
  EXPECT_NEAR(kept.mean().item<double>(), 0.75, 0.003);
  for (const int64_t dim : {0, 1, 2, 3})
    EXPECT_NEAR((kept * kept.roll(1, dim)).mean().item<double>(), 0.75 * 0.75, 0.003) << dim;
  for (const int order : {1, 2}) {
    expect_as_in_libtorch(dropping, operands, 4e-6, order, [&](const Tensors& in) {
      return ((in[0].matmul(in[1].mT()) * 0.4).softmax(-1) * kept / 0.75).matmul(in[2]);
    });
  }
}

TEST(FastAttention, NeverHoldsAllWeightsEvenWithDropout) {
  const Tensors operands = Heads{600, 600, 2}.operands();
  const auto largest = [&](bool fast_kernels) {
    return largest_tensor_in([&] {
      in_a_step([&] { return derivatives_of(attention({}, true, 0.1), operands); }, fast_kernels);
    });
  };
  EXPECT_LE(largest(true), operands[0].numel());
  EXPECT_GE(largest(false), 2 * 6 * 600 * 600);
}

}  // namespace
}  // namespace fulmen::test
