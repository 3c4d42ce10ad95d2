// The callbacks that change how a fit goes, and the calls that they make for it.
#include <fulmen/callbacks/backbone_finetuning.h>
#include <fulmen/callbacks/gradient_accumulation_scheduler.h>
#include <fulmen/callbacks/lambda_callback.h>
#include <fulmen/callbacks/spike_detection.h>
#include <fulmen/callbacks/stochastic_weight_averaging.h>
#include <fulmen/callbacks/timer.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/optim/sgd.h>

#include "support/data_files.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

TEST(AccumulationSchedule, SetsEachEpochsWindowsAndThePlannedEnd) {
  for (const auto& [max_steps, planned] : {std::pair(-1, 5 + 2 + 2 + 3), {8, 8}, {99, 12}}) {
    Probe probe;
    std::vector<int64_t> steps;
    const auto spy = std::make_shared<Spy>();
    spy->epoch_end = [&, wanted = planned](Context& context) {
      steps.push_back(context.global_step());
      EXPECT_EQ(context.planned_steps(), wanted);
    };
    fit(probe, gradients_of({1, 1, 1, 1, 1}),
        {.max_epochs = 4,
         .max_steps = max_steps,
         .callbacks = {made<GradientAccumulationScheduler>({{{1, 4}, {3, 2}, {7, 1}}})}},
        spy);
    EXPECT_EQ(steps,
              (max_steps == 8 ? std::vector<int64_t>{5, 7, 8} : std::vector<int64_t>{5, 7, 9, 12}));
    EXPECT_EQ(probe.moved(), planned);
  }
}

TEST(AccumulationSchedule, RefusesWhatMakesNoSense) {
  const TempDir folder;
  const auto error_with = [&](const std::string& scheduling, const std::string& accumulate = "1") {
    const Result result = run_in(
        folder, "fit", mlp_config(),
        {"--trainer.callbacks+=GradientAccumulationScheduler", "--trainer.callbacks.scheduling",
         scheduling, "--trainer.accumulate_grad_batches", accumulate});
    EXPECT_EQ(result.status, 2) << scheduling;
    return result.err;
  };
  EXPECT_THAT(error_with("{0: 0}"), HasSubstr("at least 1"));
  EXPECT_THAT(error_with("{-1: 2}"), HasSubstr("an epoch below 0"));
  EXPECT_THAT(error_with("{first: 2}"), HasSubstr("a whole number"));
  EXPECT_THAT(error_with("{1: 2, 01: 3}"), HasSubstr("twice"));
  EXPECT_THAT(error_with("[2]"), HasSubstr("such as {0: 8, 4: 2}"));
  EXPECT_THAT(error_with("{}"), HasSubstr("is required"));
  EXPECT_THAT(error_with("{0: 2}", "4"), HasSubstr("is set twice"));
}

// Every weight has the gradient 1, so it moves by the sum of its rates.
struct Headed : Probe {
  Headed() {
    step = [this](const Batch& /*batch*/, int64_t /*index*/) {
      return Loss((w + body + norm->bias).sum());
    };
  }

  std::shared_ptr<torch::nn::Module> backbone =
      register_module("backbone", std::make_shared<torch::nn::Module>());
  at::Tensor body = backbone->register_parameter("body", at::zeros({1}));
  torch::nn::BatchNorm1d norm = backbone->register_module("norm", torch::nn::BatchNorm1d(1));
};

class Backbone : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(Each, Backbone, testing::ValuesIn(precisions()));

TEST_P(Backbone, ThawsAtARateThatDoublesUpToTheHeads) {
  Headed headed;
  fit(headed, gradients_of({1}),
      tuned({.max_epochs = 6,
             .callbacks = {made<BackboneFinetuning>(
                 {.unfreeze_backbone_at_epoch = 2, .backbone_initial_ratio_lr = 0.25})}}));
  EXPECT_EQ(headed.w.item<double>(), -6);
  EXPECT_EQ(headed.norm->bias.item<double>(), -6);
  EXPECT_EQ(headed.body.item<double>(), -(0.25 + 0.5 + 1 + 1));
}

TEST(BackboneFinetuning, JoinsAnOptimizerThatLeftTheFrozenOutAndThenItsSchedule) {
  Headed headed;
  headed.optimizers = [&] {
    return Optimizers(std::make_unique<torch::optim::SGD>(std::vector{headed.w}, 1),
                      std::make_shared<ExponentialLR>(ExponentialLR::Options{.gamma = 0.5}),
                      Interval::step);
  };
  fit(headed, gradients_of({1, 1}),
      {.max_epochs = 2,
       .callbacks = {made<BackboneFinetuning>(
           {.unfreeze_backbone_at_epoch = 0, .backbone_initial_lr = 0.125, .train_bn = false})}});
  EXPECT_EQ(headed.body.item<double>(), -(0.125 + 0.125 + 0.25 + 0.125));
  EXPECT_EQ(headed.norm->bias.item<double>(), 0);
  EXPECT_FALSE(headed.norm->is_training());
}

TEST(BackboneFinetuning, KeepsItsOwnRateBesideSwa) {
  Headed headed;
  const auto spy = std::make_shared<Spy>();
  std::vector<double> rates;
  spy->batch_end = [&](Context& context) { rates.push_back(context.group_settings(0).back().lr); };
  fit(headed, gradients_of({1}),
      {.max_epochs = 3,
       .callbacks = {made<BackboneFinetuning>(
                         {.unfreeze_backbone_at_epoch = 0, .backbone_initial_lr = 0.25}),
                     made<StochasticWeightAveraging>(
                         {.swa_lrs = {0.75}, .swa_epoch_start = 1, .annealing_epochs = 0})}},
      spy);
  EXPECT_THAT(rates, ElementsAre(0.25, 0.5, 0.75));
}

TEST(BackboneFinetuning, NamesTheSubmodulesWhenThereIsNoBackbone) {
  const TempDir folder;
  const Result result =
      run_in(folder, "fit", mlp_config(), {"--trainer.callbacks+=BackboneFinetuning"});
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err,
              AllOf(HasSubstr("no submodule 'backbone'"), HasSubstr("some of: layers")));
}

TEST(HeldRate, OutlastsAResumeOnlyWithItsHolder) {
  const TempDir folder;
  const auto holder = made<LambdaCallback>(
      {.on_train_epoch_start = [](Context& context) { context.hold_learning_rate(0, 0, 0.25); }});
  const auto moved_by = [&](int64_t steps,
                            const std::vector<std::shared_ptr<Callback>>& callbacks) {
    Probe probe;
    Trainer({.max_steps = steps, .default_root_dir = folder.path(), .callbacks = callbacks})
        .fit(probe, gradients_of({1, 1, 1, 1}), std::nullopt, {.ckpt_path = "last"});
    return probe.moved();
  };
  EXPECT_EQ(moved_by(1, {holder}), 0.25);
  EXPECT_EQ(moved_by(2, {holder}), 0.5);
  EXPECT_EQ(moved_by(3, {}), 1.5);
}

TEST(ContextCalls, RefuseAWrongMomentOrValue) {
  const auto error_in_training = [](const std::function<void(Context&)>& call) {
    Probe probe;
    return error_of([&] {
      fit(probe, gradients_of({1}),
          {.callbacks = {made<LambdaCallback>({.on_train_start = call})}});
    });
  };
  EXPECT_THAT(error_in_training([](Context& context) { context.add_group("late", {}); }),
              HasSubstr("only in the setup hook"));
  EXPECT_THAT(error_in_training([](Context& context) { context.hold_learning_rate(0, 1, 0.1); }),
              HasSubstr("there is no group 1"));
  EXPECT_THAT(error_in_training([](Context& context) { context.hold_learning_rate(0, 0, kNan); }),
              HasSubstr("a rate of 0 or more"));
  EXPECT_THAT(error_in_training([](Context& context) {
                State weights;
                weights.set_tensor("w", at::zeros({2}));
                context.set_weights(weights);
              }),
              HasSubstr("no 'w' of that shape"));
}

TEST(LambdaCallback, GetsTrueGradientsAndOutcomes) {
  Probe probe;
  std::vector<double> seen;
  fit(probe, gradients_of({0.5}),
      {.precision = "16-mixed",
       .callbacks = {
           made<LambdaCallback>({.on_before_optimizer_step =
                                     [&](Context& /*context*/, Gradients& gradients) {
                                       seen.push_back(gradients.clip_by_norm(0.25).item<double>());
                                     },
                                 .on_after_optimizer_step =
                                     [&](Context& /*context*/, const StepOutcome& outcome) {
                                       seen.push_back(outcome.loss_scale);
                                     }})}});
  EXPECT_THAT(seen, ElementsAre(0.5, 65536));
  EXPECT_NEAR(probe.moved(), 0.25, 1e-5);
}

TEST(Timer, StopsAfterAStepOrAnEpochAndCountsEarlierRuns) {
  for (const auto& [interval, steps] : {std::pair("step", 2), {"epoch", 4}}) {
    Probe probe;
    const auto timer = made<Timer>({.duration = std::chrono::hours(1), .interval = interval});
    const auto spy = std::make_shared<Spy>();
    spy->before_step = [&](Gradients& /*gradients*/) {
      State later;
      later.set_text("microseconds", "3600000000");
      if (probe.moved() == 1) timer->load_state_dict(later);
    };
    const TempDir folder;
    Trainer({.max_epochs = 3, .default_root_dir = folder.path(), .callbacks = {timer, spy}})
        .fit(probe, gradients_of({1, 1, 1, 1}));
    EXPECT_EQ(probe.moved(), steps);
    Trainer({.max_epochs = 3,
             .default_root_dir = folder.path(),
             .callbacks = {made<Timer>({.duration = std::chrono::hours(1)})}})
        .fit(probe, gradients_of({1, 1, 1, 1}), std::nullopt, {.ckpt_path = "last"});
    EXPECT_EQ(probe.moved(), steps);
    EXPECT_LE(timer->time_remaining(), Duration(0));
  }
}

class Spikes : public testing::Test {
 protected:
  std::string error_on(const std::vector<double>& losses, SpikeDetectionOptions options = {}) {
    Probe probe;
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      return Loss((batch["g"] + 0 * probe.w).sum());
    };
    return error_of<TrainingSpikeException>([&] {
      fit(probe, gradients_of(losses),
          {.default_root_dir = folder.path(), .callbacks = {made<SpikeDetection>(options)}});
    });
  }

  TempDir folder;
};

TEST_F(Spikes, EndTheRunAndNameTheBatches) {
  EXPECT_THAT(error_on({1, 1, 1, 3}),
              HasSubstr("in batch 3 of epoch 0: the loss is 3, and its mean was 1"));
  EXPECT_EQ(read_text(folder / "skip_batches.json"), "[2, 3]\n");
  EXPECT_THAT(error_on({1, kNan}, {.exclude_batches_path = folder / "new/own.json"}),
              HasSubstr("in batch 1"));
  EXPECT_EQ(read_text(folder / "new/own.json"), "[0, 1]\n");
}

TEST_F(Spikes, AreJudgedAsTheOptionsSay) {
  EXPECT_EQ(error_on({1, 1, 1, 2.9}), "(no error)");
  EXPECT_EQ(error_on({1, 9, 9}, {.warmup = 2}), "(no error)");
  EXPECT_EQ(error_on({1, 1, 4}, {.atol = 5}), "(no error)");
  EXPECT_EQ(error_on({9, 1, 1, 4}), "(no error)");
  EXPECT_THAT(error_on({9, 1, 1, 4}, {.window = 2}), HasSubstr("in batch 3"));
  EXPECT_THAT(error_on({4, 9, 1}, {.mode = "max", .rtol = 0.5}), HasSubstr("in batch 2"));
  EXPECT_THAT(error_on({1, kNan, INFINITY, 1, 5}, {.finite_only = false}), HasSubstr("in batch 4"));
}

}  // namespace
}  // namespace fulmen::test
