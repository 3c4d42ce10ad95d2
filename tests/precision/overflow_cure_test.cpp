// A forward pass that leaves float16's range still follows float32's curve.
#include <fulmen/plugins/native_amp.h>
#include <torch/nn/modules/rnn.h>

#include "support/overflowing.h"
#include "support/program.h"
#include "support/ranks.h"
#include "support/step_waits.h"

namespace fulmen::test {
namespace {

using testing::DoubleNear;
using testing::HasSubstr;
using testing::Not;
using testing::Pointwise;

struct Overflow {
  std::string name;
  ThreeLayers::Between between;
  /// What the note is to list.
  std::string layers;
  double input_factor = 1;
};

at::Tensor near_the_limit(const at::Tensor& x) { return x.tanh() * 6e4; }

at::Tensor large_product(ThreeLayers& model, const at::Tensor& x) {
  const at::Tensor hidden = model.first(x) * 1e3;
  return at::linear(hidden, model.second->weight * 1e3);
}

const std::vector<Overflow>& overflows() {
  using Model = ThreeLayers;
  static const std::vector<Overflow> kAll = {
      {"product", [](Model& model, const at::Tensor& x) { return large_product(model, x); },
       "second"},
      {"convolution",
       [](Model& model, const at::Tensor& x) {
         const at::Tensor wide = model.first(x).mul(1e3).unsqueeze(2);
         return at::conv1d(wide, model.second->weight.unsqueeze(2) * 1e3).squeeze(2);
       },
       "second"},
      {"attention_scores",
       [](Model& model, const at::Tensor& x) {
         const at::Tensor keys = both_layers(model, x) * 1e3;
         return at::softmax(keys.matmul(keys.t()) * 1e-6, -1).matmul(keys);
       },
       "second"},
      {"residual",
       [](Model& model, const at::Tensor& x) {
         const at::Tensor stream = near_the_limit(model.first(x) * 2);
         return stream + near_the_limit(model.second(x) * 2);
       },
       "second"},
      {"residual_in_place",
       [](Model& model, const at::Tensor& x) {
         at::Tensor stream = near_the_limit(model.first(x) * 2).view({-1, 2, 4});
         stream += near_the_limit(model.second(x) * 2).view({-1, 2, 4});
         return stream.flatten(1);
       },
       "second"},
      // In float16, the square is infinite and the result a finite 0.
      {"hidden_by_a_norm",
       [](Model& model, const at::Tensor& x) {
         const at::Tensor large = both_layers(model, x) * 2e3;
         return large * (large * large).mean(-1, true).rsqrt();
       },
       "second"},
      {"input",
       [](Model& model, const at::Tensor& x) {
         return model.second(at::layer_norm(model.first(x), {8}));
       },
       "first", 1e6},
      {"recomputed",
       [](Model& model, const at::Tensor& x) {
         const auto part = [&model](const at::Tensor& input) {
           return at::dropout(large_product(model, input), 0.1, true);
         };
         return recompute(model, part, x);
       },
       "second"}};
  return kAll;
}

std::vector<double> losses_in(const Overflow& overflow, const TrainerOptions& options,
                              std::string* said = nullptr) {
  const DataLoader loader = in_fours(samples_times(overflow.input_factor));
  ThreeLayers model(overflow.between);
  const std::string text = stderr_of([&] { fit(model, loader, options); });
  if (said != nullptr) *said = text;
  return model.losses();
}

class OverflowCure : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(In, OverflowCure, testing::Values("16-mixed", "O2", "16-true"));

TEST_P(OverflowCure, FollowsFloat32FromTheFirstStep) {
  for (const Overflow& overflow : overflows()) {
    SCOPED_TRACE(overflow.name);
    // Gradients of such large activations are as small, and need a loss scale.
    const AmpOptions amp{.loss_scale = "dynamic"};
    std::string said;
    const std::vector<double> losses =
        losses_in(overflow, {.precision = GetParam(), .amp = amp}, &said);
    EXPECT_THAT(losses, Pointwise(DoubleNear(0.02), losses_in(overflow, {})));
    EXPECT_THAT(said, HasSubstr("amp: { keep_fp32: [" + overflow.layers + "] }"));
    EXPECT_THAT(said, Not(HasSubstr("skipped")));
  }
}

TEST_P(OverflowCure, TakesItsOwnLineAsAnOption) {
  const Overflow& overflow = overflows().front();
  std::string said;
  const AmpOptions amp{.loss_scale = "dynamic", .keep_fp32 = {"second"}, .cure_overflows = false};
  EXPECT_THAT(losses_in(overflow, {.precision = GetParam(), .amp = amp}, &said),
              Pointwise(DoubleNear(0.02), losses_in(overflow, {})));
  EXPECT_EQ(said, "");
}

TEST_P(OverflowCure, OnlyNamesTheLayerWhenItIsOff) {
  EXPECT_THAT(error_of([&] {
                losses_in(overflows().front(),
                          {.precision = GetParam(), .amp = {.cure_overflows = false}});
              }),
              HasSubstr("in the forward pass, linear after 'second' overflowed float16"));
}

TEST_P(OverflowCure, ChangesNoBitWhereNothingOverflows) {
  // The mask turns into minus infinity, as it may.
  const Overflow masked{"", [](ThreeLayers& model, const at::Tensor& x) {
                          at::Tensor scores = at::dropout(both_layers(model, x), 0.2, true);
                          scores += at::eye(4, 8, at::device(x.device())) * -1e9;
                          return scores.softmax(-1);
                        }};
  const auto losses = [&](bool cures, std::string* said) {
    return losses_in(masked,
                     {.precision = GetParam(), .amp = {.loss_scale = 64, .cure_overflows = cures}},
                     said);
  };
  std::string said;
  EXPECT_EQ(losses(true, &said), losses(false, nullptr));
  EXPECT_EQ(said, "");
}

at::Tensor first_then_norm(ThreeLayers& model, const at::Tensor& x) {
  return model.second(at::layer_norm(model.first(x), {8}));
}

TEST_P(OverflowCure, LosesNoStepToALaterOverflowOrTwoOnAGpu) {
  const DataLoader loader = in_fours(samples_times(1e6, 16));
  ThreeLayers model(first_then_norm);
  const auto spy = std::make_shared<Spy>();
  stderr_of([&] { fit(model, loader, {.precision = GetParam(), .amp = {.loss_scale = 64}}, spy); });
  EXPECT_LE(skipped_in(*spy), test_accelerator() == "cpu" ? 0 : 2);
  EXPECT_TRUE(std::isfinite(model.losses().back()));
}

TEST(OverflowInTheBackwardPass, IsRepeatedAtALowerScaleInACuredRun) {
  if (test_accelerator() != "cpu") GTEST_SKIP() << "A GPU skips that step.";
  const Batch samples = samples_times(1e6);
  // The second batch of its window, after a scale has been found.
  samples["y"].narrow(0, 20, 4).mul_(300);
  const auto weights_in = [&](const char* precision) {
    ThreeLayers model(first_then_norm);
    const auto spy = std::make_shared<Spy>();
    const TrainerOptions options{
        .precision = precision, .accumulate_grad_batches = 2, .gradient_clip_val = 1};
    stderr_of([&] { fit(model, in_fours(samples), options, spy); });
    EXPECT_EQ(skipped_in(*spy), 0);
    return model.second->weight.detach();
  };
  for (const char* precision : {"16-mixed", "O2"})
    EXPECT_TRUE(weights_in(precision).allclose(weights_in("32-true"), 0, 1e-4)) << precision;
}

TEST_P(OverflowCure, CoversEvaluation) {
  const DataLoader loader = in_fours(samples_times(1e6, 30, 31));
  const auto loss_in = [&](const std::string& precision) {
    ThreeLayers model(first_then_norm);
    return Trainer(quiet({.precision = precision})).validate(model, loader).at("val_loss");
  };
  EXPECT_THAT(stderr_of([&] { EXPECT_NEAR(loss_in(GetParam()), loss_in("32-true"), 0.005); }),
              HasSubstr("keep_fp32: [first]"));
}

TEST_P(OverflowCure, IsExactAcrossAResume) {
  // Only one batch overflows, so the resumed run cannot find the layer by itself.
  const DataLoader loader = in_fours(samples_times(1e6, 0, 4));
  const TempDir folder;
  const auto weights_after = [&](const std::string& name, int64_t steps) {
    TrainerOptions options = quiet({.precision = GetParam(), .max_steps = steps});
    options.enable_checkpointing = true;
    options.default_root_dir = folder / name;
    ThreeLayers model(first_then_norm);
    stderr_of([&] { Trainer(options).fit(model, loader, {}, {.ckpt_path = "last"}); });
    return model.first->weight.detach().cpu();
  };
  weights_after("resumed", 3);
  EXPECT_TRUE(weights_after("resumed", 10).equal(weights_after("straight", 10)));
}

TEST(OverflowInAnOwnLoop, IsCuredAndKeptInTheState) {
  const Batch batch = samples_times(1e6);
  ThreeLayers model(first_then_norm);
  const auto wanted = model.loss_on(batch).item<double>();
  SGD optimizer(model.parameters(), SGDOptions{.lr = 0.01});
  State state;
  stderr_of([&] {
    NativeAmp amp(model, optimizer);
    const at::Tensor loss = amp.forward([&] { return model.loss_on(batch); });
    EXPECT_NEAR(loss.item<double>(), wanted, 0.005);
    amp.backward(loss);
    EXPECT_TRUE(amp.step().applied());
    state = amp.state_dict();
  });
  NativeAmp later(model, optimizer);
  stderr_of([&] { later.load_state_dict(state); });
  EXPECT_EQ(later.forward([&] { return model.first(at::ones({1, 8})); }).scalar_type(), at::kFloat);
  EXPECT_EQ(later.forward([&] { return model.second(at::ones({1, 8})); }).scalar_type(), at::kHalf);
}

TEST(OverflowInAnOwnLoop, IsFoundBehindTheGatesOfAnLstm) {
  torch::nn::LSTM lstm(2, 3);
  SGD optimizer(lstm->parameters(), SGDOptions{.lr = 0.01});
  NativeAmp amp(*lstm, optimizer, {.init_scale = 8, .autocast_rules = "cuda"});
  const at::Tensor x = at::tensor({1e5F, 1.0F}).view({1, 1, 2});
  stderr_of([&] { amp.backward(amp.forward([&] { return std::get<0>(lstm(x)).sum(); })); });
  EXPECT_TRUE(amp.step().applied());
}

TEST(WaitsOnDevice, NoneOnceAnOverflowIsCured) {
  if (test_accelerator() == "cpu") GTEST_SKIP() << "There is no GPU.";
  for (const char* precision : {"16-mixed", "O2"}) {
    losses_in(overflows().front(),
              {.precision = precision, .callbacks = {std::make_shared<StepWaits>()}});
    EXPECT_TRUE(waits_in_each_step(0)) << precision;
  }
}

using OverflowOnRanks = OnRanks;

TEST_F(OverflowOnRanks, OfOneIsCuredOnAll) {
  if (!is_rank_of(2)) return;
  for (const char* precision : {"16-mixed", "O2"}) {
    // Only rank 1 gets this sample.
    const DataLoader loader = in_fours(samples_times(1e6, 1, 2));
    at::ScalarType type = at::kHalf;
    ThreeLayers model([&](ThreeLayers& own, const at::Tensor& x) {
      const at::Tensor hidden = own.first(x);
      type = hidden.scalar_type();
      return own.second(at::layer_norm(hidden, {8}));
    });
    const auto spy = std::make_shared<Spy>();
    fit(model, loader, {.precision = precision}, spy);
    EXPECT_EQ(type, at::kFloat) << precision;
    EXPECT_EQ(skipped_in(*spy), 0) << precision;
  }
}

}  // namespace
}  // namespace fulmen::test
