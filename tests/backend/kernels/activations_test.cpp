#include "support/kernels.h"

namespace fulmen::test {
namespace {

std::vector<Computation> activations() {
  return {[](const Tensors& in) { return at::gelu(in[0]); },
          [](const Tensors& in) { return at::gelu(in[0], "tanh"); },
          [](const Tensors& in) { return at::silu(in[0]); }};
}

TEST(FastActivations, AgreeWithLibTorchInEveryLayoutAndType) {
  seed_everything(0);
  const at::Tensor values = at::randn({7, 33, 91}) * 3;
  for (const Computation& activation : activations()) {
    for (const at::Tensor& input : {values, values.transpose(0, 2), values.slice(2, 1, {}, 2),
                                    at::full({}, 0.7), values.narrow(0, 0, 0)})
      expect_as_in_libtorch(activation, {input});
    expect_as_in_libtorch(activation, {values}, 2e-6, /*order=*/2);
    expect_as_in_libtorch(activation, {values.to(at::kHalf)}, 5e-4);
    expect_as_in_libtorch(activation, {values.to(at::kBFloat16)}, 4e-3);
  }
}

TEST(FastActivations, AreRightFarFromZeroAndPassAnOverflowOn) {
  const at::Tensor far = at::tensor({-1e9, -1e4, -100.0, -20.0, 20.0, 100.0, 1e4, 1e9}, at::kFloat);
  for (const Computation& activation : activations()) {
    const Tensors found = in_a_step([&] { return derivatives_of(activation, {far}); });
    const Tensors wanted = derivatives_of(activation, {far});
    for (const size_t i : {0, 1}) EXPECT_TRUE(found[i].allclose(wanted[i], 1e-6, 1e-7)) << found[i];
    const at::Tensor bad = at::tensor({kNan, HUGE_VAL}, at::kFloat);
    EXPECT_FALSE(in_a_step([&] { return activation({bad}); }).isfinite().any().item<bool>());
  }
}

TEST(FastRmsNorm, AgreesWithLibTorch) {
  seed_everything(0);
  const Computation weighted = [](const Tensors& in) {
    return at::rms_norm(in[0], in[1].sizes(), in[1], 1e-3);
  };
  for (const at::Tensor& input :
       {at::randn({3, 23, 37}), at::randn({37}), at::randn({37, 5}).t()}) {
    for (const int order : {1, 2})
      expect_as_in_libtorch(weighted, {input, at::randn({37})}, 4e-6, order);
    expect_as_in_libtorch([](const Tensors& in) { return at::rms_norm(in[0], {37}); }, {input});
  }
  expect_as_in_libtorch(weighted, {at::randn({3, 5, 7}), at::randn({5, 7})});
}

}  // namespace
}  // namespace fulmen::test
