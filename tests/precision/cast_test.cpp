// A cast changes types, and nothing else.
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using Cast = InEveryPrecision;
INSTANTIATE_TEST_SUITE_P(In, Cast, testing::ValuesIn(precisions()));

TEST_P(Cast, KeepsParametersThatShareMemoryTogether) {
  const at::Tensor twin = probe.register_parameter("twin", at::zeros({1}));
  twin.set_data(probe.w.data());
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return probe.w + 2 * twin; };
  // With a hook that reads the gradients, and without one.
  fit_on(gradients_of({1}));
  fit(probe, gradients_of({1}), tuned());
  EXPECT_EQ(probe.w.item<double>(), -6);
  EXPECT_TRUE(twin.is_alias_of(probe.w));
}

TEST_P(Cast, KeepsViewsOfOneBlockAsTheyOverlap) {
  const at::Tensor block = at::zeros({7});
  const at::Tensor rows =
      probe.register_parameter("rows", block.narrow(0, 1, 4).view({2, 2}).data());
  const at::Tensor columns = probe.register_parameter("columns", rows.t().data());
  const at::Tensor tail = probe.register_buffer("tail", block.narrow(0, 3, 3).data());
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return rows[1][1] + 2 * columns[0][1];
  };
  fit_on(gradients_of({1}));
  EXPECT_TRUE(tail.to(at::kFloat).equal(at::tensor({-2.0F, -1.0F, 0.0F})));
  EXPECT_TRUE(columns.t().equal(rows));
}

struct Rotary : torch::nn::Module {
  at::Tensor cosines() const { return at::outer(at::arange(2048), inv_freq).cos(); }
  at::Tensor inv_freq = register_buffer("inv_freq", at::pow(10000, at::arange(8) / -8.0));
};

TEST(KeepFp32, LeavesBuffersOutOfTheCastWhetherNamedOrNot) {
  const auto error_with = [](std::vector<std::string> patterns) {
    Probe probe;
    const auto rotary = probe.register_module("rotary", std::make_shared<Rotary>());
    double error = 0;
    probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
      error = (rotary->cosines() - Rotary().cosines()).abs().max().item<double>();
      EXPECT_EQ(probe.w.scalar_type(), at::kHalf);
      return probe.w * 1;
    };
    fit(probe, gradients_of({1}),
        {.precision = "O2", .amp = {.init_scale = 8, .keep_fp32 = std::move(patterns)}});
    return error;
  };
  EXPECT_EQ(error_with({}), 0);
  for (const char* pattern : {"rotary", "rotary.inv_freq", "*.inv_freq"})
    EXPECT_EQ(error_with({pattern}), 0) << pattern;
  EXPECT_THAT(error_of([&] { error_with({"rotery"}); }),
              HasSubstr("'rotery' in amp.keep_fp32 matches no tensor or module of the model. Did "
                        "you mean 'rotary'?"));
}

TEST(KeepFp32, LayersComputeInTheTypeOfTheirOwnWeights) {
  for (const char* precision : {"O2", "16-true", "bf16-true"}) {
    SCOPED_TRACE(precision);
    Probe probe;
    auto first = probe.register_module("first", torch::nn::Linear(2, 2));
    auto norm = probe.register_module("norm", torch::nn::LayerNorm(std::vector<int64_t>{2}));
    auto batch_norm = probe.register_module("batch_norm", torch::nn::BatchNorm1d(2));
    auto last = probe.register_module("last", torch::nn::Linear(2, 2));
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      const at::Tensor wide = first->forward(batch["x"]);
      const at::Tensor narrow = norm->forward(wide);
      const at::Tensor result = last->forward(batch_norm->forward(narrow));
      EXPECT_EQ(wide.scalar_type(), at::kFloat);
      EXPECT_EQ(narrow.scalar_type(), probe.w.scalar_type());
      EXPECT_EQ(result.scalar_type(), probe.w.scalar_type());
      return result.square().mean() + wide.sum();
    };
    const at::Tensor before = first->bias.clone();
    AmpOptions amp = {.keep_fp32 = {"first", "*.running_var"}};
    if (precision == std::string("O2")) amp.init_scale = 1;
    fit(probe, DataLoader({{"x", at::eye(2)}}, {.batch_size = 2}),
        {.precision = precision, .amp = amp});
    EXPECT_FALSE(first->bias.equal(before));
    EXPECT_FALSE(batch_norm->running_var.eq(1).all().item<bool>());
  }
}

TEST(KeepFp32, TakesAnyPartOfTheBuiltInModels) {
  const TempDir folder;
  const std::vector<std::array<const char*, 2>> cases = {
      {"gpt_nano", "['*.ln_1', '*.c_fc', '*wpe']"},
      {"gpt_nano", "['*.c_attn', '*wte', '*.c_proj']"},
      {"lstm", "[lstm]"}};
  for (const auto& [config, patterns] : cases) {
    const Result result =
        run_in(folder, "fit", source_path(std::string("configs/") + config + ".yaml"),
               {"--trainer.precision=O2", "--trainer.fast_dev_run=1", "--data.batch_size=2",
                "--amp.keep_fp32", patterns});
    EXPECT_TRUE(succeeded(result)) << patterns;
    EXPECT_THAT(result.err, Not(HasSubstr("matches no tensor"))) << patterns;
  }
}

TEST(KeepFp32, TakesInAValueThatFloat16CannotHold) {
  Probe probe;
  const at::Tensor mask = probe.register_parameter("mask", at::tensor({0.0F, -1e9F}), false);
  probe.register_parameter("infinite_mask", at::tensor({0.0, -HUGE_VAL}), false);
  EXPECT_THAT(stderr_of([&] { fit(probe, gradients_of({1}), {.precision = "16-true"}); }),
              AllOf(HasSubstr("'mask' holds 1e+09, which is infinite in float16"),
                    Not(HasSubstr("infinite_mask"))));
  EXPECT_EQ(mask[1].item<double>(), -1e9);
}

}  // namespace
}  // namespace fulmen::test
