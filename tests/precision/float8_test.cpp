#include <torch/nn/modules/linear.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

// torchao's recipe, written out in float64.
at::Tensor in_float8(const at::Tensor& tensor, at::ScalarType type, double limit) {
  const auto scale = static_cast<float>(limit / tensor.abs().max().item<double>());
  return (tensor.to(at::kFloat) * scale).clamp(-limit, limit).to(type).to(at::kDouble) / scale;
}

// Within the rounding to bfloat16, which is a small part of fp8's own error.
bool is_rounded_from(const at::Tensor& actual, const at::Tensor& exact) {
  return actual.to(at::kDouble).allclose(exact, 1.0 / 256, 1e-6);
}

struct Float8Layer : Probe {
  explicit Float8Layer(at::IntArrayRef shape) {
    seed_everything(1);
    layer =
        register_module("layer", torch::nn::Linear(torch::nn::LinearOptions(24, 7).bias(false)));
    x = at::randn(shape).to(at::kBFloat16).requires_grad_();
    weight = layer->weight.detach().clone();
    step = [this](const Batch& /*batch*/, int64_t /*index*/) {
      y = multiply();
      upstream = at::randn_like(y);
      return Loss((y * upstream).sum());
    };
  }
  void on_before_optimizer_step(Context& /*context*/, Gradients& /*gradients*/) override {
    weight_gradient = layer->weight.grad().clone();
  }

  Float8Layer(const Float8Layer&) = delete;
  Float8Layer& operator=(const Float8Layer&) = delete;

  torch::nn::Linear layer{nullptr};
  std::function<at::Tensor()> multiply = [this] { return layer(x); };
  at::Tensor x, y, weight, upstream, weight_gradient;
};

void expect_recipe(Float8Layer& module) {
  fit(module, gradients_of({1}), {.precision = "fp8-mixed"});
  const at::Tensor x = in_float8(module.x.detach(), at::kFloat8_e4m3fn, 448).view({-1, 24});
  const at::Tensor w = in_float8(module.weight, at::kFloat8_e4m3fn, 448);
  const at::Tensor g = in_float8(module.upstream, at::kFloat8_e5m2, 57344).view({-1, 7});
  EXPECT_EQ(module.y.scalar_type(), at::kBFloat16);
  EXPECT_TRUE(is_rounded_from(module.y.view({-1, 7}), x.mm(w.t())));
  EXPECT_TRUE(is_rounded_from(module.x.grad().view({-1, 24}), g.mm(w)));
  EXPECT_TRUE(is_rounded_from(module.weight_gradient, g.t().mm(x)));
}

TEST(Float8, FollowsTheRecipeHoweverTheLayerIsWritten) {
  for (const std::vector<int64_t>& shape : {std::vector<int64_t>{5, 24}, {3, 50, 24}, {24}}) {
    Float8Layer module(shape);
    expect_recipe(module);
  }
  Float8Layer functional({5, 24});
  functional.multiply = [&] { return at::linear(functional.x, functional.layer->weight); };
  expect_recipe(functional);
  Float8Layer with_bias({5, 24});
  with_bias.multiply = [&] {
    return at::addmm(at::zeros({7}), with_bias.x, with_bias.layer->weight.t());
  };
  expect_recipe(with_bias);
}

TEST(Float8, LeavesAnExcludedLayerInBfloat16) {
  Float8Layer plain({5, 24});
  fit(plain, gradients_of({1}), {.precision = "bf16-mixed"});
  Float8Layer excluded({5, 24});
  const std::string said = stderr_of([&] {
    fit(excluded, gradients_of({1}), {.precision = "fp8-mixed", .amp = {.fp8_exclude = {"layer"}}});
  });
  EXPECT_TRUE(excluded.weight_gradient.equal(plain.weight_gradient));
  EXPECT_THAT(said, HasSubstr("no linear layer for fp8"));
}

TEST(Float8, NoticesAnOverflowThatTheCastWouldHide) {
  Float8Layer module({5, 24});
  module.x.detach()[0][0] = std::numeric_limits<float>::infinity();
  const auto spy = std::make_shared<Spy>();
  EXPECT_THAT(error_of([&] { fit(module, gradients_of({1}), {.precision = "fp8-mixed"}, spy); }),
              HasSubstr("1 of 1 steps were skipped"));
  EXPECT_EQ(spy->outcomes.at(0).kind, StepOutcome::Kind::non_finite);
  EXPECT_TRUE(module.y.isnan().all().item<bool>());
  EXPECT_TRUE(module.layer->weight.equal(module.weight));
}

}  // namespace
}  // namespace fulmen::test
