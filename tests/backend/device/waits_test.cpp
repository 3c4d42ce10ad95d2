// The host queues the next backward pass before it reads a result. Each built-in class is held to
// that in cli/resume_every_class_test.cpp.
#include <fulmen/callbacks/spike_detection.h>
#include <fulmen/metrics/metric_names.h>
#include <fulmen/models/mlp.h>
#include <fulmen/optim/muon.h>
#include <fulmen/plugins/precisions.h>

#include "support/archives.h"
#include "support/data_files.h"
#include "support/optimizers.h"
#include "support/ranks.h"
#include "support/regression.h"
#include "support/step_waits.h"

namespace fulmen::test {
namespace {

struct CardsClip : Callback {
  explicit CardsClip(bool is_ahead = true) : ahead(is_ahead) {}
  bool runs_ahead() const override { return ahead; }
  void on_before_optimizer_step(Context& context, Gradients& gradients) override {
    context.log("norm", gradients.clip_by_norm(0.5));
    gradients.clip_by_value(0.1);
  }
  bool ahead;
};

// A step is skipped, so that its way is counted too.
DataLoader rows_with_an_overflow() {
  const Batch rows = regression_rows(0, 96);
  rows["x"][17].fill_(NAN);
  return DataLoader(rows, {.batch_size = 8});
}

testing::AssertionResult fits_with_waits(int64_t count, TrainerOptions options,
                                         const MakeOptimizer& make = nullptr) {
  Regression model(0.1);
  if (make) model.optimizers = [&] { return make(model.parameters()); };
  options.callbacks.push_back(std::make_shared<StepWaits>());
  options.amp.init_scale = options.precision == "O2" ? 16 : options.amp.init_scale;
  Trainer(quiet(options)).fit(model, rows_with_an_overflow());
  return waits_in_each_step(count);
}

TEST(WaitsOnDevice, AreNoneInAnyPrecisionWithAnyKernels) {
  for (const detail::PrecisionPolicy& policy : detail::all_policies()) {
    for (const char* kernels : {"aten", "cuda"}) {
      TrainerOptions options{.precision = policy.name, .gradient_clip_val = 1};
      options.update_kernels = kernels;
      EXPECT_TRUE(fits_with_waits(0, options)) << policy.name << " " << kernels;
    }
    EXPECT_TRUE(fits_with_waits(0, {.precision = policy.name}, maker<Muon>({}))) << policy.name;
  }
  EXPECT_TRUE(fits_with_waits(0, {.precision = "bf16-true", .amp = {.stochastic_rounding = true}}));
}

TEST(WaitsOnDevice, AreNoneWithAnyClip) {
  for (const char* precision : {"16-mixed", "O2"}) {
    for (const double norm : {0.5, 1.0, 2.0, 30.0, HUGE_VAL}) {
      EXPECT_TRUE(fits_with_waits(
          0, {.precision = precision, .gradient_clip_val = 1, .gradient_clip_norm_type = norm}))
          << norm;
    }
    EXPECT_TRUE(fits_with_waits(
        0, {.precision = precision, .gradient_clip_val = 1, .gradient_clip_algorithm = "value"}));
    EXPECT_TRUE(fits_with_waits(0, {.precision = precision,
                                    .accumulate_grad_batches = 2,
                                    .callbacks = {std::make_shared<CardsClip>()}}));
  }
}

TEST(WaitsOnDevice, AreCountedWhereAHookAsksForTheOutcome) {
  struct Curious : Callback {
    void on_train_batch_end(Context& context, const Loss& /*loss*/, const Batch& /*batch*/,
                            int64_t /*index*/) override {
      context.skipped_steps();
    }
  };
  EXPECT_FALSE(fits_with_waits(0, {.callbacks = {std::make_shared<Curious>()}}));
  EXPECT_FALSE(fits_with_waits(0, {.callbacks = {std::make_shared<CardsClip>(false)}}));
}

TEST(WaitsOnDevice, AreNoneWithAnyMetricWhoseValueIsTheCpus) {
  seed_everything(0);
  const at::Tensor x = at::randn({24, 4});
  for (const std::string& name : detail::built_in_metric_names()) {
    const bool regresses = std::set<std::string>{"mae", "mse", "rmse", "r2"}.contains(name);
    const DataLoader rows({{"x", x}, {"y", regresses ? x.sum(1) : x.slice(1, 1).argmax(1)}},
                          {.batch_size = 4});
    std::vector<Metrics> found;
    for (const char* accelerator : {"cpu", "cuda"}) {
      seed_everything(1);
      Mlp model({.sizes = {4, regresses ? 1 : 3},
                 .loss = regresses ? "mse" : "auto",
                 .scores = {.metrics = {name}, .train_metrics = {name}}});
      TrainerOptions options = quiet({.callbacks = {std::make_shared<StepWaits>()}});
      options.accelerator = accelerator;
      found.push_back(Trainer(options).fit(model, rows, rows));
    }
    EXPECT_TRUE(waits_in_each_step(0)) << name;
    for (const auto& [key, value] : found[0]) EXPECT_NEAR(found[1].at(key), value, 1e-4) << key;
  }
}

TEST(WaitsOnDevice, AreNoneWhileAnExportedModelsLabelsAreCounted) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("recurrent"));
  const at::Tensor tokens = at::arange(23 * 5).square().remainder(7).view({23, 5});
  write_tensors(folder / "rows.safetensors",
                {{"x", tokens}, {"y", tokens.masked_fill(tokens.eq(2), -100)}});
  for (const char* accelerator : {"cpu", "cuda"}) {
    ASSERT_TRUE(succeeded(run_in(folder, "fit", config,
                                 {"--trainer.accumulate_grad_batches=2", "--trainer.accelerator",
                                  accelerator, "--trainer.callbacks=StepWaits"},
                                 App().add<StepWaits>("StepWaits"))));
  }
  EXPECT_TRUE(waits_in_each_step(0));
  EXPECT_THAT(logged(folder, "val_loss", 1),
              testing::Pointwise(DoubleNear(1e-4), logged(folder, "val_loss", 0)));
}

class WaitsOnRanksOnDevice : public OnRanks {};

TEST_F(WaitsOnRanksOnDevice, AreNoneWithAnyStrategy) {
  if (!is_rank_of(2)) return;
  for (const char* strategy : {"ddp", "zero"}) {
    for (const char* precision : {"16-mixed", "O2"}) {
      TrainerOptions options{.precision = precision, .gradient_clip_val = 1};
      options.strategy.name = strategy;
      EXPECT_TRUE(fits_with_waits(0, options)) << strategy << precision;
      EXPECT_TRUE(fits_with_waits(0, options, maker<Muon>({}))) << strategy << precision;
      options.callbacks = {std::make_shared<CardsClip>(),
                           made<SpikeDetection>({.rtol = 999, .finite_only = false})};
      EXPECT_TRUE(fits_with_waits(0, options)) << strategy << precision;
    }
  }
}

TEST_F(WaitsOnRanksOnDevice, AHookThatRunsAheadMustTreatTheRanksAlike) {
  if (!is_rank_of(2)) return;
  struct Uneven : CardsClip {
    void on_before_optimizer_step(Context& context, Gradients& gradients) override {
      gradients.clip_by_norm(context.is_global_zero() ? 0.01 : 0.02);
    }
  };
  EXPECT_THAT(
      error_of([] { return fits_with_waits(0, {.callbacks = {std::make_shared<Uneven>()}}); }),
      HasSubstr("return false from runs_ahead"));
}

}  // namespace
}  // namespace fulmen::test
