// tests/against_lightning.py compares these callbacks' numbers with Lightning's.
#include <fulmen/callbacks/ema_weight_averaging.h>
#include <fulmen/callbacks/stochastic_weight_averaging.h>
#include <torch/nn/modules/batchnorm.h>

#include "support/data_files.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

class Averaging : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(Each, Averaging, testing::ValuesIn(precisions()));

TEST_P(Averaging, EmaTakesInOnlyAppliedSteps) {
  fit_on(gradients_of({0.25, 0.5, kNan, kNan, 0.25}),
         {.callbacks = {made<EMAWeightAveraging>({.decay = 0.5})}});
  EXPECT_NEAR(probe.w.item<double>(), -((0.25 + 0.75) / 2 + 1) / 2, rounding());
}

TEST_P(Averaging, EmaValidatesTheAverageAndTrainsOnFromTheWeights) {
  std::vector<double> validated;
  probe.validate = [&](const Batch& /*batch*/) { validated.push_back(probe.w.item<double>()); };
  Trainer(quiet(tuned({.max_epochs = 4,
                       .num_sanity_val_steps = 0,
                       .callbacks = {made<EMAWeightAveraging>(
                           {.decay = 0.5, .update_starting_at_step = 1})}})))
      .fit(probe, gradients_of({0.25}), gradients_of({1}));
  EXPECT_THAT(validated, ElementsAre(-0.25, -0.5, -0.625, -0.8125));
}

TEST(Ema, AveragesTheMastersAndGivesThemBackAfterValidation) {
  Probe probe;
  probe.w.detach().fill_(1);
  // In float16, the weight never leaves 1.
  const double small = 0x1p-15;
  Trainer(quiet({.precision = "O2",
                 .amp = {.init_scale = 256},
                 .max_epochs = 3,
                 .callbacks = {made<EMAWeightAveraging>({.decay = 0.5})}}))
      .fit(probe, gradients_of({small}), gradients_of({1}));
  EXPECT_EQ(probe.w.item<double>(), 1 - 2.25 * small);
}

TEST(Ema, CountsAppliedStepsForItsInterval) {
  Probe probe;
  fit(probe, gradients_of({1, 1, 1, kNan, 1, 1}),
      {.callbacks = {made<EMAWeightAveraging>({.decay = 0.5, .update_every_n_steps = 2})}});
  EXPECT_EQ(probe.w.item<double>(), -((1 + 3) / 2.0 + 5) / 2);
}

TEST(Ema, IsWhatACheckpointOffersWhileTrainingResumesFromTheWeights) {
  const TempDir folder;
  const auto fit_to = [&](int64_t epochs, const RunOptions& run, bool averages) {
    Probe probe;
    TrainerOptions options{.max_epochs = epochs, .default_root_dir = folder.path()};
    options.callbacks = {std::make_shared<ModelCheckpoint>(
        ModelCheckpointOptions{.filename = "{epoch}", .save_top_k = -1})};
    if (averages) options.callbacks.push_back(made<EMAWeightAveraging>({.decay = 0.5}));
    Trainer(options).fit(probe, gradients_of({1}), std::nullopt, run);
    return probe.w.item<double>();
  };
  EXPECT_EQ(fit_to(3, {}, true), -2.25);
  const fs::path second = folder / "version_0/checkpoints/epoch=1.safetensors";
  EXPECT_EQ(read_weights(second).tensor("w").item<double>(), -1.5);
  EXPECT_EQ(read_weights(last_of(folder)).tensor("w").item<double>(), -2.25);
  EXPECT_EQ(fit_to(3, {.ckpt_path = second}, true), -2.25);
  EXPECT_EQ(fit_to(4, {.ckpt_path = last_of(folder)}, false), -4);
}

TEST(Ema, LeavesTheTrainedWeightsWhenValidationFails) {
  Probe probe;
  probe.validate = [](const Batch& /*batch*/) { throw Error("broken"); };
  Trainer trainer(
      quiet({.num_sanity_val_steps = 0, .callbacks = {made<EMAWeightAveraging>({.decay = 0.5})}}));
  EXPECT_EQ(error_of([&] { trainer.fit(probe, gradients_of({1, 1}), gradients_of({1})); }),
            "broken");
  EXPECT_EQ(probe.w.item<double>(), -2);
}

TEST(Ema, KeepsCountersAndMasksWhole) {
  Probe probe;
  const at::Tensor mask = probe.register_buffer("mask", at::full({1}, -INFINITY));
  const at::Tensor count = probe.register_buffer("count", at::zeros({}, at::kLong));
  const auto spy = std::make_shared<Spy>();
  spy->before_step = [&](Gradients& /*gradients*/) { count.add_(1); };
  fit(probe, gradients_of({1, 1, 1}), {.callbacks = {made<EMAWeightAveraging>({})}}, spy);
  EXPECT_EQ(mask.item<double>(), -INFINITY);
  EXPECT_EQ(count.item<int64_t>(), 3);
}

TEST_P(Averaging, SwaAveragesWhatEachEpochStartsWithAtItsOwnRate) {
  // The rates are 1, 1, 0.75, 0.5 and 0.5, so epochs 1 to 4 start at these weights.
  fit_on(gradients_of({0.125}),
         {.max_epochs = 5,
          .callbacks = {made<StochasticWeightAveraging>({.swa_lrs = {0.5},
                                                         .swa_epoch_start = 2,
                                                         .annealing_epochs = 2,
                                                         .annealing_strategy = "linear"})}});
  EXPECT_NEAR(probe.w.item<double>(), -0.125 * (1 + 2 + 2.75 + 3.25) / 4, rounding());
}

TEST(Swa, RetakesBatchNormsStatisticsAtTheAverageWithoutLogging) {
  Probe probe;
  auto norm = probe.register_module("norm", torch::nn::BatchNorm1d(1));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    norm->forward((batch["g"] + probe.w).view({-1, 1}));
    probe.log("w", probe.w);
    return Loss(probe.w.sum() * (1 + 0 * batch["g"].sum()));
  };
  const Metrics metrics =
      fit(probe, gradients_of({kNan, 0, 1, 2, 3, 6}, 2),
          {.max_epochs = 3,
           .callbacks = {made<StochasticWeightAveraging>({.swa_lrs = {1}, .swa_epoch_start = 1})}});
  EXPECT_EQ(probe.w.item<double>(), -2);
  EXPECT_FLOAT_EQ(norm->running_mean.item<float>(), 3 - 2);
  EXPECT_FLOAT_EQ(norm->running_var.item<float>(), (0.5F + 4.5F) / 2);
  EXPECT_EQ(norm->options.momentum(), 0.1);
  EXPECT_EQ(metrics.at("w"), -5);
}

TEST(Swa, RenewsTheStatisticsOfANormOfAnotherClass) {
  Probe probe;
  const at::Tensor mean = probe.register_buffer("running_mean", at::zeros({1}));
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    mean.lerp_(probe.w.detach(), 0.1);
    return Loss(probe.w.sum());
  };
  fit(probe, gradients_of({0, 0}),
      {.max_epochs = 3,
       .callbacks = {made<StochasticWeightAveraging>({.swa_lrs = {1}, .swa_epoch_start = 1})}});
  EXPECT_NEAR(mean.item<double>(), probe.w.item<double>(), 1e-3);
}

TEST(Swa, IsRefusedBeforeTrainingWhereItsResultWouldBeWrong) {
  struct Once : BatchStream {
    std::optional<Batch> next() override {
      if (std::exchange(is_read, true)) return std::nullopt;
      return Batch{{"g", at::ones({2})}};
    }
    bool is_read = false;
  };
  Probe probe;
  const auto swa = made<StochasticWeightAveraging>({.swa_lrs = {1}});
  EXPECT_THAT(error_of([&] {
                fit(probe, gradients_of({1}), {.callbacks = {swa, made<EMAWeightAveraging>({})}});
              }),
              HasSubstr("Keep one of them"));
  probe.register_module("norm", torch::nn::BatchNorm1d(1));
  EXPECT_THAT(
      error_of([&] { fit(probe, DataLoader(std::make_shared<Once>()), {.callbacks = {swa}}); }),
      HasSubstr("use EMAWeightAveraging"));
  EXPECT_EQ(probe.moved(), 0);
}

TEST(Swa, NeverLeavesTheUntrainedWeights) {
  Probe probe;
  fit(probe, gradients_of({1}),
      {.max_epochs = 1, .callbacks = {made<StochasticWeightAveraging>({.swa_lrs = {1}})}});
  EXPECT_EQ(probe.moved(), 1);
}

TEST(Averages, TakeTheirOptionsAsLightningCliPrintsThem) {
  for (const char* callback :
       {"{class_path: EMAWeightAveraging, init_args: {device: null, multi_avg_fn: null}}",
        "{class_path: StochasticWeightAveraging, init_args: {swa_lrs: 0.1, avg_fn: null, device: "
        "Unable to serialize instance cpu}}"})
    EXPECT_TRUE(succeeded(run({"fit", "--print_config", "--trainer.callbacks", callback})));
}

TEST(Swa, SaysWhatItNeeds) {
  Probe probe;
  EXPECT_THAT(
      error_of([&] {
        fit(probe, gradients_of({1}),
            {.max_steps = 3, .callbacks = {made<StochasticWeightAveraging>({.swa_lrs = {1}})}});
      }),
      HasSubstr("'trainer.max_epochs' sets no limit for swa_epoch_start"));
  EXPECT_THAT(error_of([&] {
                fit(probe, gradients_of({1}),
                    {.callbacks = {made<StochasticWeightAveraging>({.swa_lrs = {1, 2}})}});
              }),
              HasSubstr("has 2 swa_lrs"));
  EXPECT_THAT(error_of([&] { made<StochasticWeightAveraging>({}); }),
              HasSubstr("swa_lrs' is required"));
}

}  // namespace
}  // namespace fulmen::test
