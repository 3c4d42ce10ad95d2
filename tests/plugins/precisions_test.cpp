#include <fulmen/core/formats/safetensors.h>
#include <fulmen/plugins/native_amp.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adagrad.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

constexpr auto kF16 = at::kHalf;
constexpr auto kB16 = at::kBFloat16;
constexpr auto kF32 = at::kFloat;
constexpr auto kF64 = at::kDouble;

TEST(Precisions, ComputeInTheTypesOfTheirTable) {
  struct Expected {
    TrainerOptions options;
    // Of a weight, batch norm, the input, a product, the loss, and a weight before the step.
    std::vector<at::ScalarType> types;
    double loss_scale;
  };
  const std::vector<Expected> table = {
      {{.precision = "32"}, {kF32, kF32, kF32, kF32, kF32, kF32}, 1},
      {{.precision = "64"}, {kF64, kF64, kF64, kF64, kF64, kF64}, 1},
      {{.precision = "16"}, {kF32, kF32, kF32, kF16, kF32, kF32}, 65536},
      {{.precision = "bf16"}, {kF32, kF32, kF32, kB16, kF32, kF32}, 1},
      {{.precision = "16-true"}, {kF16, kF32, kF16, kF16, kF32, kF32}, 1},
      {{.precision = "BF16-TRUE"}, {kB16, kF32, kB16, kB16, kF32, kB16}, 1},
      {{.precision = "O0"}, {kF32, kF32, kF32, kF32, kF32, kF32}, 1},
      {{.precision = "o1"}, {kF32, kF32, kF32, kF16, kF32, kF32}, 65536},
      {{.precision = "O2"}, {kF16, kF32, kF16, kF16, kF32, kF32}, 65536},
      {{.precision = "O3"}, {kF16, kF16, kF16, kF16, kF32, kF32}, 1},
      {{.precision = "O0", .amp = {.loss_scale = 128}}, {kF32, kF32, kF32, kF32, kF32, kF32}, 128},
      {{.precision = "O2",
        .amp = {.dtype = "bfloat16", .loss_scale = "1", .keep_batchnorm_fp32 = false}},
       {kB16, kB16, kB16, kB16, kF32, kF32},
       1},
      {{.precision = "O3", .amp = {.loss_scale = "dynamic", .keep_batchnorm_fp32 = true}},
       {kF16, kF32, kF16, kF16, kF32, kF32},
       65536},
      {{.precision = "bf16-true", .amp = {.master_weights = true}},
       {kB16, kF32, kB16, kB16, kF32, kF32},
       1},
      {{.precision = "O2", .amp = {.enabled = false}}, {kF32, kF32, kF32, kF32, kF32, kF32}, 1}};
  for (const Expected& expected : table) {
    // A weight that happens to be tiny makes batch norm's gradient overflow.
    seed_everything(0);
    Probe probe;
    auto linear = probe.register_module("linear", torch::nn::Linear(1, 2));
    auto norm = probe.register_module("norm", torch::nn::BatchNorm1d(2));
    const at::Tensor count = probe.register_buffer("count", at::tensor({70000}));
    std::vector<at::ScalarType> seen;
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      const at::Tensor product = linear->forward(batch["g"].unsqueeze(1));
      const at::Tensor loss = at::mse_loss(norm->forward(product), at::zeros_like(product));
      for (const auto& tensor : {linear->weight, norm->running_var, batch["g"], product, loss})
        seen.push_back(tensor.scalar_type());
      EXPECT_EQ(count.item<int64_t>(), 70000);
      return loss / 64;
    };
    const auto spy = std::make_shared<Spy>();
    spy->before_step = [&](Gradients& /*gradients*/) {
      seen.push_back(linear->weight.scalar_type());
    };
    EXPECT_EQ(fit(probe, gradients_of({1, 2, 4}, 3), expected.options, spy).at("loss_scale"),
              expected.loss_scale);
    EXPECT_EQ(seen, expected.types) << expected.options.precision;
  }
}

TEST(Precisions, LeaveTargetsUnrounded) {
  Probe probe;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    at::Tensor loss = at::l1_loss(probe.w, batch["y"]);
    probe.log("loss", loss);
    return loss;
  };
  EXPECT_EQ(
      fit(probe, DataLoader({{"y", at::tensor({1001.0F})}}), {.precision = "bf16-true"}).at("loss"),
      1001);
}

TEST(Precisions, NameAWeightThatOutgrewFloat16) {
  Probe probe;
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({60000, 60000}), {.precision = "16-true"}); }),
              HasSubstr("The weight 'w' is not finite; float16 ends at 65504"));
}

TEST(Precisions, AreShownAtStartUp) {
  Probe probe;
  const std::string shown = stderr_of([&] {
    Trainer({.precision = "o2",
             .amp = {.loss_scale = "128"},
             .max_epochs = 1,
             .enable_checkpointing = false,
             .logger = false})
        .fit(probe, gradients_of({1}));
  });
  EXPECT_THAT(
      shown, testing::ContainsRegex(
                 "precision +O2\n +weights +float16\n +autocast +off\n +keep_batchnorm_fp32 +true\n"
                 " +master_weights +true\n +loss_scale +128\n"));
}

TEST(Precisions, RefuseWhatMakesNoSenseWithTheReason) {
  const auto refusal = [](const std::string& precision, const AmpOptions& amp) {
    return error_of<InputError>([&] { Trainer({.precision = precision, .amp = amp}); });
  };
  EXPECT_THAT(refusal("O1", {.master_weights = true}),
              HasSubstr("makes no sense under O1: the weights are not cast"));
  EXPECT_THAT(refusal("O1", {.keep_batchnorm_fp32 = true}), HasSubstr("nothing to leave out"));
  EXPECT_THAT(refusal("16-true", {.stochastic_rounding = true}), HasSubstr("use bf16-true"));
  EXPECT_THAT(refusal("bf16-true", {.master_weights = true, .stochastic_rounding = true}),
              HasSubstr("Remove one of the two"));
  EXPECT_THAT(refusal("O2", {.loss_scale = "-1"}), HasSubstr("'dynamic' or a positive number"));
  EXPECT_THAT(refusal("02", {}), HasSubstr("Did you mean 'O2'?"));
}

TEST(Precisions, SwitchedOffEqualFloat32BitForBit) {
  const auto trained = [](const std::string& precision, bool enabled) {
    seed_everything(0);
    Probe probe;
    auto linear = probe.register_module("linear", torch::nn::Linear(1, 9));
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      return linear->forward(batch["g"]).sin().sum();
    };
    fit(probe, gradients_of({0.1, 0.7, 0.3}),
        {.precision = precision, .amp = {.enabled = enabled}, .gradient_clip_val = 0.3});
    return linear->weight;
  };
  for (const std::string& precision : precisions())
    EXPECT_TRUE(trained(precision, false).equal(trained("32", true))) << precision;
}

TrainerOptions o2(TrainerOptions options = {}) {
  options.precision = "O2";
  options.amp.init_scale = 128;
  return options;
}

TEST(Masters, LoseNoBitsToTheCastAndKeepSmallUpdates) {
  const TempDir folder;
  constexpr float kStart = 1.0001F;
  Probe probe;
  probe.w.data().fill_(kStart);
  const at::Tensor frozen =
      probe.register_parameter("frozen", at::full({1}, kStart), /*requires_grad=*/false);
  std::vector<double> in_the_model;
  const auto spy = std::make_shared<Spy>();
  spy->batch_end = [&](Context& /*context*/) { in_the_model.push_back(probe.w.item<double>()); };
  Trainer(o2({.max_epochs = 1, .default_root_dir = folder.path(), .callbacks = {spy}}))
      .fit(probe, gradients_of(std::vector(3, -0x1p-12)));

  // Float16 steps by 2^-10 here, so only the second update tips the rounded copy over.
  EXPECT_THAT(in_the_model, ElementsAre(1, 1 + 0x1p-10, 1 + 0x1p-10));
  const State saved = read_safetensors(folder / "version_0/checkpoints/last.safetensors");
  for (const at::Tensor& weight : {probe.w, saved.tensor("model.w")})
    EXPECT_EQ(weight.item<float>(), kStart + 3 * 0x1p-12F);
  for (const at::Tensor& weight : {frozen, saved.tensor("model.frozen")})
    EXPECT_EQ(weight.item<float>(), kStart);

  Probe other;
  other.register_parameter("frozen", at::zeros({1}));
  Trainer(quiet(o2()))
      .validate(other, gradients_of({0}),
                {.weights_path = folder / "version_0/checkpoints/last.safetensors"});
  EXPECT_TRUE(other.w.equal(probe.w));
}

TEST(Masters, AreWhatAClipOfTheModelsOwnParametersReaches) {
  Probe probe;
  const auto spy = std::make_shared<Spy>();
  spy->before_step = [&](Gradients& /*gradients*/) {
    torch::nn::utils::clip_grad_norm_(probe.parameters(), 0.1234567);
  };
  fit(probe, gradients_of({10}), o2(), spy);
  EXPECT_NEAR(probe.moved(), 0.1234567, 1e-7);
}

TEST(Masters, FollowWhatAHookDoesToTheModel) {
  Probe probe;
  const auto spy = std::make_shared<Spy>();
  spy->batch_end = [&](Context& /*context*/) { probe.w.data().clamp_(-2, 2); };
  fit(probe, gradients_of({5, -1}), o2(), spy);
  EXPECT_EQ(probe.w.item<double>(), -1);
}

TEST(Masters, SumAWindowInFloat32) {
  Probe probe;
  std::vector<double> values(64, 0x1p-12);
  values.front() = 1;
  fit(probe, gradients_of(values), o2({.accumulate_grad_batches = 64}));
  EXPECT_EQ(probe.moved(), (1 + 63 * 0x1p-12) / 64);
}

TEST(Masters, AreWhatAnOptimizerMakesItsStateFor) {
  Probe probe;
  probe.optimizers = [&] { return std::make_unique<torch::optim::Adagrad>(probe.parameters(), 1); };
  // Its square flushes to zero in float16.
  fit(probe, gradients_of({0x1p-14}), o2());
  EXPECT_NEAR(probe.moved(), 1, 1e-4);
}

// First run with Apex, whose users clipped the model's gradients where the masters' were meant.
TEST(Masters, GetAnUpdateOfTheClippedNormAtEveryApexLevel) {
  seed_everything(0);
  const Batch rows{{"x", at::rand({500, 1000})}, {"y", at::randint(2000, {500}, at::kLong)}};
  const auto step = [&](const std::string& level, double clip) {
    seed_everything(1);
    Probe probe(0);
    auto linear = probe.register_module("linear", torch::nn::Linear(1000, 2000));
    const auto flat = [&] {
      return at::cat({linear->weight.flatten(), linear->bias}).detach().to(at::kDouble);
    };
    const at::Tensor start = flat();
    probe.optimizers = [&] {
      return std::make_unique<SGD>(probe.parameters(), SGDOptions{.lr = 100});
    };
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      const at::Tensor loss = at::cross_entropy_loss(linear->forward(batch["x"]), batch["y"]);
      EXPECT_NEAR(loss.item<double>(), 7.65, 0.05);
      return loss;
    };
    fit(probe, DataLoader(rows, {.batch_size = 500}),
        {.precision = level, .gradient_clip_val = clip});
    return flat() - start;
  };
  for (const char* level : {"O0", "O1", "O2"}) {
    const at::Tensor clipped = step(level, 0.02);
    const auto norm = clipped.norm().item<double>();
    const auto difference = (step(level, 0) - clipped).abs().mean().item<double>();
    std::cout << level << ": update norm " << norm << ", mean difference " << difference << '\n';
    EXPECT_NEAR(norm, 2, 5e-4) << level;
    EXPECT_NEAR(difference, 0.0385, 0.001) << level;
  }
}

TEST(MixedGroups, ShareOneOverflowDecisionThatStartsCleanEachStep) {
  Probe probe;
  const at::Tensor wide = at::zeros({1}).requires_grad_();
  probe.optimizers = [&] {
    return std::make_unique<SGD>(std::vector<ParameterGroup>{{{probe.w}}, {{wide}}},
                                 SGDOptions{.lr = 1});
  };
  // First only the 16-bit gradient overflows, then only the float32 one, then neither.
  probe.step = [&](const Batch& batch, int64_t index) {
    return (batch["g"] * probe.w).to(at::kFloat) + (index == 1 ? kNan : 2) * wide;
  };
  const auto spy = std::make_shared<Spy>();
  fit(probe, gradients_of({1000, 1, 3}),
      {.precision = "O3", .amp = {.loss_scale = "dynamic", .init_scale = 128}}, spy);
  EXPECT_THAT(spy->each(&StepOutcome::loss_scale), ElementsAre(128, 64, 32));
  EXPECT_EQ(probe.w.scalar_type(), at::kHalf);
  EXPECT_EQ(probe.moved(), 3);
  EXPECT_EQ(wide.item<double>(), -2);
}

TEST(StaticScale, StaysPutAndStillSkipsAnOverflow) {
  Probe probe;
  const auto spy = std::make_shared<Spy>();
  fit(probe, gradients_of({1000, 1, 2}), {.precision = "O2", .amp = {.loss_scale = "128"}}, spy);
  EXPECT_THAT(spy->each(&StepOutcome::loss_scale), ElementsAre(128, 128, 128));
  EXPECT_EQ(probe.moved(), 3);
}

TEST(Hysteresis, FollowsMegatron) {
  Probe probe;
  std::vector<double> scales;
  const auto spy = std::make_shared<Spy>();
  spy->batch_end = [&](Context& context) { scales.push_back(context.loss_scale()); };
  fit(probe, gradients_of({kNan, 1, 1, kNan, 1, 1, kNan, kNan, 1, 1, 1, 1}),
      {.precision = "16-mixed", .amp = {.init_scale = 1024, .growth_interval = 4, .hysteresis = 2}},
      spy);
  EXPECT_THAT(scales, ElementsAre(1024, 1024, 1024, 512, 512, 512, 256, 128, 128, 128, 128, 256));
}

TEST(StochasticRounding, KeepsUpdatesThatRoundingToNearestLoses) {
  const auto moved = [](bool stochastic) {
    Probe probe(64);
    probe.w.data().fill_(1);
    fit(probe, gradients_of(std::vector(10'000, -1e-4)),
        {.precision = "bf16-true", .amp = {.stochastic_rounding = stochastic}});
    EXPECT_EQ(probe.w.scalar_type(), at::kBFloat16);
    return probe.w.to(at::kDouble).mean().item<double>() - 1;
  };
  EXPECT_EQ(moved(false), 0);
  EXPECT_NEAR(moved(true), 1, 0.05);
}

TEST(TwoPlugins, CannotShareAModelOrAnOptimizer) {
  Probe model;
  Probe other;
  SGD optimizer(model.parameters());
  SGD others_optimizer(other.parameters());
  {
    const NativeAmp first(model, optimizer);
    const auto taken = HasSubstr("already belongs to another precision plugin");
    EXPECT_THAT(error_of([&] { NativeAmp(model, others_optimizer); }), taken);
    EXPECT_THAT(error_of([&] { NativeAmp(other, optimizer); }), taken);
    EXPECT_THAT(error_of([&] { fit(model, gradients_of({1}), {.precision = "O3"}); }), taken);
  }
  fit(model, gradients_of({1}), {});
  EXPECT_EQ(model.w.scalar_type(), at::kFloat);
  EXPECT_EQ(model.moved(), 1);
}

template <class Recurrent, class Options>
double recurrent_loss(const std::string& precision) {
  seed_everything(0);
  Probe probe(0);
  auto net = probe.register_module(
      "net", Recurrent(Options(3, 8).num_layers(2).bidirectional(true).batch_first(true)));
  probe.optimizers = [&] {
    return std::make_unique<Adam>(probe.parameters(), AdamOptions{.lr = 0.03});
  };
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    at::Tensor loss =
        at::mse_loss(std::get<0>(net->forward(batch["x"])).narrow(2, 0, 3), batch["x"].roll(1, 1));
    probe.log("loss", loss);
    return loss;
  };
  return fit(probe, DataLoader({{"x", at::rand({16, 6, 3}) - 0.5}}, {.batch_size = 16}),
             {.precision = precision, .max_epochs = 60})
      .at("loss");
}

TEST(RecurrentLayers, LearnInEveryPrecision) {
  namespace nn = torch::nn;
  for (const std::string& precision : precisions()) {
    // Answering 0 would give 0.083.
    EXPECT_LT((recurrent_loss<nn::LSTM, nn::LSTMOptions>(precision)), 0.03) << precision;
    EXPECT_LT((recurrent_loss<nn::GRU, nn::GRUOptions>(precision)), 0.03) << precision;
    EXPECT_LT((recurrent_loss<nn::RNN, nn::RNNOptions>(precision)), 0.03) << precision;
  }
}

}  // namespace
}  // namespace fulmen::test
