// Each fast kernel, with values at the ends of float32's range among ordinary ones.
#include <fulmen/backend/kernels/activations.h>
#include <fulmen/backend/kernels/batch_norm.h>
#include <fulmen/backend/kernels/vector_code.h>

#include "support/kernels.h"

namespace fulmen::test {
namespace {

constexpr double kLargest = std::numeric_limits<float>::max();

/// Plants each extreme value in `inputs[operand]`. A result that LibTorch computes finitely must
/// agree, and an output that it finds not finite must not pass for a sound one.
void expect_alike_at_the_ends(const Computation& compute, const Tensors& inputs, size_t operand = 0,
                              const Computation& plain = nullptr,
                              double gradient_tolerance = 1e-3) {
  for (const double extreme : {-kLargest, kLargest, -1e18, 1e6, 1e-42, -HUGE_VAL, HUGE_VAL, kNan}) {
    Tensors planted = inputs;
    planted[operand] = inputs[operand].clone();
    const at::Tensor values = planted[operand].as_strided({inputs[operand].numel()}, {1});
    values.narrow(0, values.numel() / 2, 2).fill_(extreme);
    const Tensors found = in_a_step([&] { return derivatives_of(compute, planted); });
    const Tensors wanted = derivatives_of(plain ? plain : compute, planted);
    SCOPED_TRACE(testing::Message() << extreme << " in operand " << operand);
    const auto is_finite = [](const at::Tensor& all) { return all.isfinite().all().item<bool>(); };
    EXPECT_EQ(is_finite(found[0]), is_finite(wanted[0]));
    for (size_t i = 0; i < wanted.size() && is_finite(wanted[0]); ++i) {
      if (!is_finite(wanted[i])) continue;
      EXPECT_LE(relative_error(found[i], wanted[i]), i == 0 ? 1e-3 : gradient_tolerance)
          << "result " << i;
    }
  }
}

class FastKernelsAtTheEnds : public testing::Test {
 protected:
  FastKernelsAtTheEnds() { seed_everything(0); }
};

TEST_F(FastKernelsAtTheEnds, Activations) {
  if (detail::vector_code() == detail::VectorCode::portable) GTEST_SKIP() << "They are LibTorch's.";
  const Tensors values = {at::randn({64}), at::rand({64})};
  expect_alike_at_the_ends([](const Tensors& in) { return at::silu(in[0]); }, values);
  expect_alike_at_the_ends([](const Tensors& in) { return at::gelu(in[0], "tanh"); }, values);
  // oneDNN's own kernel overflows here, so this is the formula.
  expect_alike_at_the_ends([](const Tensors& in) { return at::gelu(in[0]); }, values, 0,
                           [](const Tensors& in) { return in[0] * at::special_ndtr(in[0]); });
  const Computation plain = [](const Tensors& in) { return at::silu(in[0]) * in[1]; };
  const Computation fused = [&](const Tensors& in) {
    const at::Tensor result = detail::fast_swiglu(in[0], in[1]);
    return result.defined() ? result : plain(in);
  };
  expect_alike_at_the_ends(fused, values, 0, plain);
}

TEST_F(FastKernelsAtTheEnds, RmsNorm) {
  expect_alike_at_the_ends([](const Tensors& in) { return at::rms_norm(in[0], {32}, in[1], 1e-5); },
                           {at::randn({4, 32}), at::randn({32})});
}

TEST_F(FastKernelsAtTheEnds, Attention) {
  const at::Tensor shape = at::empty({1, 2, 40, 8});
  const Tensors operands = {at::randn_like(shape), at::randn_like(shape), at::randn_like(shape)};
  const at::Tensor visible = at::rand({40, 40}) < 0.7;
  for (const at::Tensor& mask :
       {at::Tensor(), visible, at::full({40, 40}, -kLargest).masked_fill(visible, 0)}) {
    const Computation attend = [&](const Tensors& in) {
      return at::scaled_dot_product_attention(in[0], in[1], in[2],
                                              mask.defined() ? std::optional(mask) : std::nullopt);
    };
    // LibTorch's own gradients lose all digits beside a huge score, so these need only be finite.
    for (const size_t operand : {0, 1, 2})
      expect_alike_at_the_ends(attend, operands, operand, nullptr, HUGE_VAL);
  }
  const at::Tensor hidden = operands[1].abs().index_fill(2, at::tensor({3L}), -kLargest);
  expect_as_in_libtorch(
      [](const Tensors& in) { return at::scaled_dot_product_attention(in[0], in[1], in[2]); },
      {operands[0].abs(), hidden, operands[2]}, 1e-5);
}

TEST_F(FastKernelsAtTheEnds, ProductsAndConvolutions) {
  expect_alike_at_the_ends([](const Tensors& in) { return at::mm(in[0], in[1]); },
                           {at::randn({128, 128}), at::randn({128, 64}) / 20});
  expect_alike_at_the_ends([](const Tensors& in) { return at::conv2d(in[0], in[1], {}, 1, 1); },
                           {at::randn({1, 128, 28, 28}), at::randn({128, 128, 3, 3}) / 20});
}

TEST_F(FastKernelsAtTheEnds, BatchNorm) {
  const Computation plain = [](const Tensors& in) {
    return at::batch_norm(in[0], in[1], in[2], {}, {}, true, 0.1, 1e-5, false);
  };
  const Computation fused = [&](const Tensors& in) {
    const at::Tensor result = detail::fast_batch_norm(
        in[0], {in[1], in[2], at::zeros({8}), at::ones({8}), 0.1, 1e-5}, {}, false);
    return result.defined() ? result : plain(in);
  };
  const at::Tensor images = at::randn({8, 8, 32, 32}).contiguous(at::MemoryFormat::ChannelsLast);
  expect_alike_at_the_ends(fused, {images, at::randn({8}), at::randn({8})}, 0, plain);
}

TEST_F(FastKernelsAtTheEnds, LinearCrossEntropy) {
  const at::Tensor targets = at::randint(100, {256}, at::kLong);
  const Computation loss = [&](const Tensors& in) {
    return linear_cross_entropy(in[0], in[1], targets, {.bias = in[2]});
  };
  expect_alike_at_the_ends(loss, {at::randn({256, 8}), at::randn({4096, 8}), at::randn({4096})}, 2);
}

}  // namespace
}  // namespace fulmen::test
