// Faults that other trainers have had in the step, and the right result for each.
#include <fulmen/plugins/native_amp.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

using Kind = StepOutcome::Kind;

class Step : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(In, Step, testing::ValuesIn(precisions()));

TEST_P(Step, ClipsTrueGradientsNotScaledOnes) {
  const Metrics metrics = fit_on(gradients_of({10}), {.gradient_clip_val = 1});
  EXPECT_NEAR(probe.moved(), 1, 2 * rounding());
  EXPECT_EQ(metrics.at("grad_norm"), 10);
  EXPECT_EQ(metrics.at("loss_scale"), GetParam() == "16-mixed" || GetParam() == "O1"
                                          ? 65536
                                          : (GetParam() == "O2" ? 256 : 1));
}

TEST_P(Step, ClipsTrueGradientsByValue) {
  fit_on(gradients_of({10, 0.25}), {.gradient_clip_val = 2, .gradient_clip_algorithm = "Value"});
  EXPECT_EQ(probe.moved(), 2.25);
}

TEST_P(Step, ShowsHooksTrueGradientsWithEveryOptimizer) {
  const auto w = probe.parameters();
  const std::vector<std::function<Optimizers()>> choices = {
      [&] { return std::make_unique<SGD>(w); },
      [&] { return std::make_unique<Adam>(w); },
      [&] { return std::make_unique<AdamW>(w); },
      [&] { return std::make_unique<RMSprop>(w); },
      [&] { return std::make_unique<torch::optim::SGD>(w, 0.1); },
      [&] { return std::make_unique<torch::optim::Adam>(w); },
      [&] { return std::make_unique<torch::optim::AdamW>(w); },
      [&] { return std::make_unique<torch::optim::RMSprop>(w); }};
  std::vector<double> seen;
  spy->before_step = [&](Gradients& gradients) {
    seen.push_back(gradients.norm().item<double>());
    seen.push_back(probe.w.grad().item<double>());
  };
  for (const auto& choice : choices) {
    probe.optimizers = choice;
    const double before = probe.moved();
    fit_on(gradients_of({1}), {.gradient_clip_val = 0.5});
    EXPECT_GT(probe.moved(), before);
  }
  EXPECT_EQ(seen, std::vector<double>(2 * choices.size(), 1));
}

TEST_P(Step, ClipsWhatAHookLeftBehind) {
  spy->before_step = [&](Gradients& /*gradients*/) {
    probe.w.mutable_grad() = probe.w.grad() * 100;
  };
  fit_on(gradients_of({0.5}), {.gradient_clip_val = 2});
  EXPECT_NEAR(probe.moved(), 2, 2 * rounding());
}

TEST_P(Step, HoldsTheScheduleWhileStepsAreSkipped) {
  probe.optimizers = [&] {
    return Optimizers(std::make_unique<SGD>(probe.parameters(), SGDOptions{.lr = 1}),
                      std::make_shared<ExponentialLR>(ExponentialLROptions{0.5}), Interval::step);
  };
  spy->epoch_end = [](Context& context) {
    EXPECT_EQ(context.group_settings(0).front().lr, 1);
    EXPECT_EQ(context.applied_steps(0), 0);
    EXPECT_EQ(context.global_step(), 3);
  };
  const double huge = std::numeric_limits<double>::infinity();
  EXPECT_THAT(error_of([&] { fit_on(gradients_of({huge, huge, huge})); }),
              HasSubstr("3 of 3 steps were skipped: the gradient of 'w' is not finite"));
  EXPECT_EQ(probe.moved(), 0);
}

TEST(SkippedSteps, FailTheFitIfTheyAreMostEvenAcrossAResume) {
  for (const char* precision : {"32-true", "16-mixed"}) {
    const TempDir root;
    Probe probe;
    const auto fit_until = [&](int64_t steps) {
      TrainerOptions options = quiet({.precision = precision, .max_steps = steps});
      options.enable_checkpointing = true;
      options.default_root_dir = root.path();
      Trainer(options).fit(probe, gradients_of({1, kNan, 1, kNan, kNan}), {},
                           {.ckpt_path = "last"});
    };
    fit_until(4);
    EXPECT_THAT(error_of([&] { fit_until(5); }), HasSubstr("3 of 5 steps were skipped"));
  }
}

TEST(SkippedSteps, DoNotFailAFitWhileTheScaleIsFoundOrIfTheyAreAskedFor) {
  Probe probe;
  const DataLoader eights = gradients_of({8, 8, 8, 8, 8});
  fit(probe, eights, {.precision = "O2"});
  EXPECT_EQ(probe.moved(), 8);
  fit(probe, eights, {.precision = "O2", .fast_dev_run = 1});
  const auto spy = std::make_shared<Spy>();
  spy->before_step = [](Gradients& gradients) { gradients.skip_step("not now"); };
  fit(probe, eights, {}, spy);
  EXPECT_EQ(probe.moved(), 8);
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({8, 8}), {.precision = "O2"}); }),
              HasSubstr("lower amp.init_scale"));
}

TEST(LastWeights, FailTheFitIfTrainingHasMadeThemInfinite) {
  Probe masked(2);
  masked.w.data()[1] = -std::numeric_limits<double>::infinity();
  fit(masked, gradients_of({1}), {});
  EXPECT_EQ(masked.w[0].item<double>(), -1);
  Probe probe;
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({3e38, 3e38}), {}); }),
              HasSubstr("The weight 'w' is not finite"));
}

TEST_P(Step, SkipsAndReportsANanGradient) {
  int hook_calls = 0;
  spy->before_step = [&](Gradients& /*gradients*/) { ++hook_calls; };
  const std::string report =
      stderr_of([&] { fit_on(gradients_of({kNan, 1}), {.gradient_clip_val = 1}); });
  EXPECT_THAT(report,
              HasSubstr("step 0 was skipped (1 so far): the gradient of 'w' is not finite"));
  EXPECT_EQ(spy->outcomes.at(0).kind, Kind::non_finite);
  EXPECT_EQ(hook_calls, 1);
  EXPECT_NEAR(probe.moved(), 1, 2 * rounding());
}

TEST_P(Step, LeavesOptimizerStateAloneWhenSkipped) {
  const auto moved_by = [](const std::vector<double>& gradients) {
    Probe module;
    module.optimizers = [&] { return std::make_unique<AdamW>(module.parameters()); };
    const auto veto = std::make_shared<Spy>();
    veto->before_step = [](Gradients& seen) {
      if (seen.norm().item<double>() > 100) seen.skip_step("spike");
    };
    fit(module, gradients_of(gradients), tuned({}), veto);
    return module.moved();
  };
  EXPECT_EQ(moved_by({kNan, 1, 500, 3, kNan, -2}), moved_by({1, 3, -2}));
}

TEST_P(Step, StopsAtTheFiftiethSkipInARowWithADiagnosis) {
  EXPECT_THAT(error_of([&] { fit_on(gradients_of(std::vector(200, kNan))); }),
              AllOf(HasSubstr("50 steps in a row"), HasSubstr("'w'"), HasSubstr("NaN")));
  EXPECT_EQ(spy->outcomes.size(), 50);
  EXPECT_EQ(spy->outcomes.back().loss_scale, 1);
}

TEST_P(Step, CountsOnlySkipsInARow) {
  fit_on(gradients_of({kNan, kNan, 1, kNan, kNan, 1, 1, 1}), {.amp = {.max_consecutive_skips = 3}});
  EXPECT_EQ(probe.moved(), 4);
}

TEST_P(Step, KeepsBatchNormStatisticsFinite) {
  const auto linear = probe.register_module("linear", torch::nn::Linear(4, 4));
  auto norm = probe.register_module("norm", torch::nn::BatchNorm1d(4));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return norm->forward(linear->forward(at::randn({8, 4}, batch["g"].options()) * batch["g"]))
        .sin()
        .mean();
  };
  // 1e6 overflows float16; 1e30 overflows the variance in every type.
  fit_on(gradients_of({1, 1e6, 1e30, kNan, 1, 1}), {.amp = {.init_scale = 256}});
  EXPECT_TRUE(norm->running_mean.isfinite().all().item<bool>());
  EXPECT_TRUE(norm->running_var.isfinite().all().item<bool>());
  EXPECT_NE(norm->running_mean.norm().item<double>(), 0);
}

TEST_P(Step, DoesNotTakeAMaskOfInfinitiesForPoison) {
  probe.register_buffer("mask", at::full({2}, -std::numeric_limits<float>::infinity()));
  const at::Tensor count = probe.register_buffer("count", at::zeros({1}));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    count.add_(1);
    return batch["g"] * probe.w;
  };
  fit_on(gradients_of({1, kNan, 1}));
  EXPECT_EQ(count.item<double>(), 3);
}

TEST_P(Step, AveragesAShortWindowOverWhatItHolds) {
  fit_on(gradients_of({1, 1, 1, 1, 1}), {.accumulate_grad_batches = 4});
  EXPECT_THAT(spy->each(&StepOutcome::grad_norm), ElementsAre(1, 1));
}

TEST_P(Step, WeightsBatchesByWhatTheyReturn) {
  probe.step = [&](const Batch& batch, int64_t index) {
    return Loss(batch["g"] * probe.w, index == 0 ? 1 : 9);
  };
  fit_on(gradients_of({10, 0}), {.accumulate_grad_batches = 2});
  EXPECT_NEAR(probe.moved(), 1, 2 * rounding());
}

TEST_P(Step, KeepsLargeWeightsFromOverflowingFloat16) {
  // The product runs in 16 bits, so its gradient must fit there.
  probe.step = [&](const Batch& /*batch*/, int64_t index) {
    const auto loss =
        at::mm(probe.w.view({1, 1}), at::ones({1, 1}, probe.w.options())).to(at::kFloat) * 0.5;
    return Loss(loss, std::array{1, 50000, 7}.at(index));
  };
  fit_on(gradients_of({0, 0, 0}), {.accumulate_grad_batches = 3});
  EXPECT_NEAR(probe.moved(), 0.5, 5e-3);
}

TEST_P(Step, LeavesAPassedOverBatchOutOfTheMean) {
  probe.step = [&](const Batch& batch, int64_t index) {
    if (index == 1) return Loss();
    return Loss(batch["g"] * probe.w, index == 2 ? 0 : 1);
  };
  fit_on(gradients_of({1, 1, kNan, 1}), {.accumulate_grad_batches = 2});
  EXPECT_THAT(spy->each(&StepOutcome::grad_norm), ElementsAre(1, 1));
}

TEST_P(Step, SkipsAWindowThatWasPassedOverWhole) {
  probe.step = [&](const Batch& batch, int64_t index) {
    return index == 0 ? Loss(batch["g"] * probe.w) : Loss();
  };
  fit_on(gradients_of({1, 1}));
  EXPECT_EQ(spy->outcomes.at(1).kind, Kind::vetoed);
  EXPECT_EQ(probe.moved(), 1);
}

TEST_P(Step, TreatsASharedModuleOnce) {
  Probe shared;
  const auto inner = std::make_shared<Probe>();
  shared.register_module("first", inner);
  shared.register_module("second", inner);
  shared.step = [&](const Batch& batch, int64_t /*index*/) { return batch["g"] * inner->w; };
  fit(shared, gradients_of({10}), tuned({.gradient_clip_val = 1}), spy);
  EXPECT_NEAR(inner->moved(), 1, 2 * rounding());

  shared.optimizers = [&] { return std::make_unique<torch::optim::SGD>(shared.parameters(), 1); };
  fit(shared, gradients_of({10}), tuned({.gradient_clip_val = 1}), spy);
  EXPECT_NEAR(inner->moved(), 2, 2 * rounding());
  EXPECT_THAT(spy->each(&StepOutcome::grad_norm), ElementsAre(10, 10));
}

TEST_P(Step, ClipsSparseGradients) {
  const at::Tensor table = probe.register_parameter("table", at::zeros({4, 3}));
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return at::embedding(table, at::tensor({1, 1, 2}).to(table.device()), -1, false,
                         /*sparse=*/true)
        .sum();
  };
  fit_on(gradients_of({0, 0}), {.accumulate_grad_batches = 2, .gradient_clip_val = 1});
  EXPECT_NEAR(spy->outcomes.at(0).grad_norm, std::sqrt(15), 2 * rounding());
  EXPECT_NEAR(table.norm().item<double>(), 1, 2 * rounding());
}

TEST_P(Step, ClipsGradientsWhoseSquaresOverflowFloat32) {
  if (has_float16_weights()) GTEST_SKIP() << "float16 cannot hold such a gradient";
  Probe four(4);
  fit(four, gradients_of({1e20}), tuned({.gradient_clip_val = 1}), spy);
  EXPECT_NEAR(four.moved(), 1, 2 * rounding());
}

TEST_P(Step, TrainsParametersOutsideTheModule) {
  const at::Tensor outside = at::zeros({1}, c10::Device(test_accelerator())).requires_grad_();
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return 3 * probe.w + 4 * outside; };
  probe.optimizers = [&] {
    return std::make_unique<SGD>(std::vector{probe.w, outside}, SGDOptions{.lr = 1});
  };
  fit_on(gradients_of({0}), {.gradient_clip_val = 1});
  EXPECT_NEAR(outside.item<double>(), -0.8, 2 * rounding());
}

TEST_P(Step, AutocastsTheForwardPassAndNoHook) {
  const auto product_type = [one = at::ones({1, 1}, c10::Device(test_accelerator()))] {
    return one.mm(one).scalar_type();
  };
  std::vector<at::ScalarType> seen;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    seen.push_back(product_type());
    at::Tensor loss = probe.w * 1;
    loss.register_hook([&](const at::Tensor& /*gradient*/) { seen.push_back(product_type()); });
    return loss;
  };
  spy->before_step = [&](Gradients& /*gradients*/) { seen.push_back(product_type()); };
  fit_on(gradients_of({0}));
  const std::map<std::string, at::ScalarType> types = {
      {"O1", at::kHalf}, {"16-mixed", at::kHalf}, {"bf16-mixed", at::kBFloat16}};
  EXPECT_THAT(seen, ElementsAre(types.contains(GetParam()) ? types.at(GetParam()) : at::kFloat,
                                at::kFloat, at::kFloat));
}

class ScaledGradients : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(In, ScaledGradients, testing::Values("16-mixed", "O1", "O2"));

TEST_P(ScaledGradients, CannotBeAlteredInOnAfterBackward) {
  const std::vector<std::function<void(Probe&)>> alterations = {
      [](Probe& wide) { torch::nn::utils::clip_grad_norm_(wide.parameters(), 1); },
      [](Probe& wide) { torch::nn::utils::clip_grad_value_(wide.parameters(), 1); },
      [](Probe& wide) { wide.zero_grad(); },
      [](Probe& wide) { wide.w.grad().zero_(); },
      [](Probe& wide) { wide.w.mutable_grad() = wide.w.grad() / 2; },
      [](Probe& wide) { wide.w.grad().data()[777].zero_(); }};
  for (const auto& alter : alterations) {
    Probe wide(1000);
    spy->after_backward = [&](Context& /*context*/) { alter(wide); };
    EXPECT_THAT(error_of([&] { fit(wide, gradients_of({1}), tuned({}), spy); }),
                AllOf(HasSubstr("Spy::on_after_backward altered the gradient of 'w'"),
                      HasSubstr("on_before_optimizer_step")));
    EXPECT_EQ(wide.moved(), 0);
  }
}

TEST_P(ScaledGradients, CannotBeAlteredBetweenTheBatchesOfAWindow) {
  const std::vector<std::function<void(at::Tensor&)>> alterations = {
      [](at::Tensor& w) { torch::nn::utils::clip_grad_norm_(w, 1); },
      // Each of these shows in one way alone: in the version, in the sample, or as a new tensor.
      [](at::Tensor& w) { w.grad()[999].zero_(); },
      [](at::Tensor& w) { w.grad().data().mul_(0.5); },
      [](at::Tensor& w) {
        const at::Tensor other = at::empty_like(w.grad());
        other.data().copy_(w.grad())[999].zero_();
        other.unsafeGetTensorImpl()->set_version_counter(
            c10::VariableVersion(static_cast<uint32_t>(w.grad()._version())));
        w.mutable_grad() = other;
      }};
  for (const auto& alter : alterations) {
    Probe wide(1000);
    wide.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
      return wide.w.slice(0, 500).sum();
    };
    spy->batch_end = [&](Context& /*context*/) { alter(wide.w); };
    EXPECT_THAT(error_of([&] {
                  fit(wide, gradients_of({1, 1}), tuned({.accumulate_grad_batches = 2}), spy);
                }),
                HasSubstr("Spy::on_train_batch_end altered"));
  }
}

TEST_P(ScaledGradients, AreUnscaledOnceThoughAutogradGivesTwoParametersTheSameMemory) {
  const at::Tensor other = probe.register_parameter("other", at::zeros({1}));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return ((probe.w.view({1, 1}) + other.view({1, 1})) * batch["g"]).sum();
  };
  fit_on(gradients_of({0.5}));
  EXPECT_EQ(probe.moved(), 0.5);
  EXPECT_EQ(other.item<double>(), -0.5);
}

TEST_P(ScaledGradients, MayBeReadEvenWhenTheyAreNan) {
  std::vector<double> seen;
  spy->after_backward = [&](Context& context) {
    seen.push_back(probe.w.grad().item<double>() / context.loss_scale());
  };
  fit(probe, gradients_of({kNan, 3}), tuned({}), spy);
  EXPECT_THAT(seen, ElementsAre(testing::IsNan(), 3));
}

TEST(LossScale, GrowsAndBacksOffWithinItsLimits) {
  Probe probe;
  const auto spy = std::make_shared<Spy>();
  fit(probe, gradients_of({1, 1, 1, 1, kNan, 1, kNan, kNan, kNan, 1}),
      {.precision = "fp16",
       .amp = {.init_scale = 8, .growth_interval = 2, .min_scale = 3, .max_scale = 16}},
      spy);
  EXPECT_THAT(spy->each(&StepOutcome::loss_scale), ElementsAre(8, 8, 16, 16, 16, 8, 8, 4, 3, 3));
  EXPECT_NEAR(probe.moved(), 6, 1e-6);
}

TEST(LossScale, SettingsDrawOnlyANoteWhereThereIsNoScaler) {
  Probe probe;
  EXPECT_THAT(stderr_of([&] {
                fit(probe, gradients_of({1}), {.precision = "bf16", .amp = {.init_scale = 8}});
              }),
              HasSubstr("note: this precision has no dynamic loss scale"));
  EXPECT_EQ(probe.moved(), 1);
}

TEST(Plugin, OfTheUserChoosesTypesButNotTheStep) {
  struct Doubling : NativeAmp {
    at::Tensor convert_input(const at::Tensor& input) const override { return input * 2; }
  };
  Probe probe;
  const auto plugin = std::make_shared<Doubling>();
  EXPECT_EQ(fit(probe, gradients_of({3}), {.plugins = {plugin}}).at("loss_scale"), 65536);
  EXPECT_EQ(probe.moved(), 6);

  const auto spy = std::make_shared<Spy>();
  spy->before_step = [&](Gradients& /*gradients*/) { plugin->step(); };
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({3}), {.plugins = {plugin}}, spy); }),
              HasSubstr("makes that call itself"));
  EXPECT_THAT(error_of([&] { Trainer({.precision = "bf16", .plugins = {plugin}}); }),
              HasSubstr("takes the place of 'precision'"));
}

}  // namespace
}  // namespace fulmen::test
