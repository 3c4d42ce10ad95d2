#include <fulmen/backend/kernels/activations.h>
#include <fulmen/backend/kernels/linear.h>
#include <fulmen/backend/kernels/rms_norm.h>
#include <fulmen/backend/kernels/rotary.h>

#include "support/kernels.h"

namespace fulmen::test {
namespace {

using FastLinear = OnFastGemm;

// The input, the weight, the bias, and the adapter's two matrices.
Tensors layer_of(int64_t rows, int64_t in, int64_t out, at::ScalarType type = at::kFloat) {
  Tensors all = {at::randn({1, rows, in}), at::randn({out, in}), at::randn({out}),
                 at::randn({5, in}), at::randn({out, 5})};
  for (at::Tensor& tensor : all) tensor = tensor.to(type);
  return all;
}

at::Tensor plain_layer(const at::Tensor& x, const Tensors& in, const at::Tensor& own) {
  return at::linear(x, in[1], in[2]) + at::linear(at::linear(own, in[3]), in[4]) * 0.5;
}
at::Tensor fast_layer(const at::Tensor& x, const Tensors& in, const at::Tensor& own = {}) {
  return detail::fast_linear(x, in[1], in[2], {in[3], in[4], 0.5, own});
}

TEST_F(FastLinear, AgreesWithLibTorchInAnyShapeAndLayout) {
  seed_everything(0);
  const Computation fast = [](const Tensors& in) { return fast_layer(in[0], in); };
  const Computation plain = [](const Tensors& in) { return plain_layer(in[0], in, in[0]); };
  for (const auto& [rows, in, out] :
       {std::array<int64_t, 3>{1, 131, 70}, {1, 1, 1}, {7, 1, 3}, {300, 33, 801}, {2100, 17, 9}}) {
    Tensors operands = layer_of(rows, in, out);
    expect_as_in_libtorch(fast, operands, 5e-6, 1, plain);
    operands[1] = operands[1].t().contiguous().t();
    expect_as_in_libtorch(fast, operands, 5e-6, 1, plain);
    if (detail::gemm_takes(at::kBFloat16))
      expect_as_in_libtorch(fast, layer_of(rows, in, out, at::kBFloat16), 2e-2, 1, plain);
  }
}

TEST_F(FastLinear, HasTwoDerivativesAfterDropoutAndThroughInputsThatItRederives) {
  seed_everything(0);
  const Tensors operands = layer_of(9, 12, 6);
  const at::Tensor gain = at::randn({12});
  for (const int order : {1, 2}) {
    expect_as_in_libtorch(
        [](const Tensors& in) { return fast_layer(in[0], in, in[0].sin()).sin(); }, operands, 1e-4,
        order, [](const Tensors& in) { return plain_layer(in[0], in, in[0].sin()).sin(); });
    const auto after = [&](const Computation& fast, const Computation& plain) {
      expect_as_in_libtorch([&](const Tensors& in) { return fast_layer(fast(in), in); }, operands,
                            1e-5, order,
                            [&](const Tensors& in) {
                              const at::Tensor x = plain(in);
                              return plain_layer(x, in, x);
                            });
    };
    const Computation norm = [&](const Tensors& in) {
      return at::rms_norm(in[0], {12}, gain.to(in[0].dtype()), 1e-5);
    };
    after(norm, norm);
    after([](const Tensors& in) { return detail::fast_swiglu(in[0], in[0].cos()); },
          [](const Tensors& in) { return at::silu(in[0]) * in[0].cos(); });
  }
}

TEST_F(FastLinear, KeepsNoInputThatItDoesNotNeedOrCanRederive) {
  Tensors in = layer_of(8, 16, 4);
  in[0].requires_grad_();
  const auto is_kept = [&](const Computation& source, bool with_adapter) {
    return in_a_step([&] {
      const at::Tensor x = source(in);
      const at::Tensor y = with_adapter ? fast_layer(x, in) : detail::fast_linear(x, in[1], in[2]);
      return x.storage().use_count() > 1;
    });
  };
  const Computation product = [](const Tensors& own) { return own[0] * 2; };
  in[3].requires_grad_();
  EXPECT_TRUE(is_kept(product, true));
  EXPECT_FALSE(is_kept(product, false));
  EXPECT_FALSE(is_kept([](const Tensors& own) { return at::rms_norm(own[0], {16}); }, true));
}

TEST(FastRotary, AgreesWithLlamasSpelling) {
  seed_everything(0);
  for (const int64_t samples : {1, 3}) {
    const at::Tensor cos = at::randn({samples, 1, 37, 10});
    const at::Tensor sin = at::randn({samples, 1, 37, 10});
    const Computation fast = [&](const Tensors& in) {
      return detail::rotary_embedding_as(in[0].scalar_type(), in[0], cos, sin).square();
    };
    const Computation plain = [&](const Tensors& in) {
      const Tensors halves = in[0].chunk(2, -1);
      return (in[0] * cos + at::cat({-halves[1], halves[0]}, -1) * sin).square();
    };
    const at::Tensor x = at::randn({3, 37, 4, 10}).transpose(1, 2);
    for (const int order : {1, 2}) expect_as_in_libtorch(fast, {x}, 2e-6, order, plain);
    expect_as_in_libtorch(fast, {x.contiguous().to(at::kBFloat16)}, 2e-2, 1, plain);
  }
}

TEST(FastRmsNorm, RoundsOnlyItsResultToBfloat16) {
  seed_everything(0);
  const Computation fast = [](const Tensors& in) {
    return detail::rms_norm_as(at::kBFloat16, in[0], in[1], 1e-5);
  };
  const Computation plain = [](const Tensors& in) {
    return at::rms_norm(in[0], {70}, in[1], 1e-5);
  };
  expect_as_in_libtorch(fast, {at::randn({2, 41, 70}), at::randn({70})}, 4e-3, 1, plain);
}

}  // namespace
}  // namespace fulmen::test
