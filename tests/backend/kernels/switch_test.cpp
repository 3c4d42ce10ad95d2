#include "support/kernels.h"

namespace fulmen::test {
namespace {

// A little of every operator that has a fast kernel.
at::Tensor loss_of_everything(const at::Tensor& weight) {
  const at::Tensor input = at::arange(300 * 128, at::kFloat).sin().view({300, 128});
  const at::Tensor heads =
      at::gelu(at::linear(input, weight.narrow(0, 0, 128))).view({1, 4, -1, 32});
  const at::Tensor mixed = at::scaled_dot_product_attention(heads, heads, at::silu(heads));
  return linear_cross_entropy(at::rms_norm(mixed.reshape({300, 128}), {128}), weight,
                              at::arange(300));
}

TEST(FastKernels, CanBeTurnedOffAndDoNotReachOutsideAStep) {
  seed_everything(0);
  const at::Tensor first = at::randn({4000, 128}) / 10;
  const auto gradient_outside = [&] {
    const at::Tensor weight = first.clone().requires_grad_();
    loss_of_everything(weight).backward();
    return weight.grad();
  };
  const auto gradient_in_fit = [&](bool fast_kernels) {
    Probe probe(first.numel());
    probe.w.detach().copy_(first.flatten());
    probe.step = [&](const Batch&, int64_t) { return loss_of_everything(probe.w.view_as(first)); };
    at::Tensor gradient;
    const auto spy = std::make_shared<Spy>();
    spy->before_step = [&](Gradients&) { gradient = probe.w.grad().view_as(first).clone(); };
    fit(probe, gradients_of({1}), {.fast_kernels = fast_kernels}, spy);
    return gradient;
  };
  const at::Tensor before = gradient_outside();
  const at::Tensor fast = gradient_in_fit(true);
  EXPECT_FALSE(fast.equal(before));
  EXPECT_LT(relative_error(fast, before), 1e-5);
  EXPECT_TRUE(gradient_in_fit(true).equal(fast));
  EXPECT_TRUE(gradient_in_fit(false).equal(before));
  EXPECT_TRUE(gradient_outside().equal(before));
}

}  // namespace
}  // namespace fulmen::test
