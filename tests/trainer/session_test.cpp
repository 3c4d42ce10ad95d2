#include <fulmen/callbacks/ema_weight_averaging.h>
#include <fulmen/core/formats/safetensors.h>
#include <torch/optim/lbfgs.h>

#include "support/regression.h"

namespace fulmen::test {
namespace {

TrainerOptions session_options(const TempDir& root, const std::string& precision) {
  TrainerOptions options = saving_in(root.path(), {.precision = precision,
                                                   .max_epochs = 2,
                                                   .accumulate_grad_batches = 2,
                                                   .gradient_clip_val = 0.5});
  if (precision != "32-true") options.amp = {.init_scale = 1 << 18, .growth_interval = 2};
  options.callbacks = {made<EMAWeightAveraging>({.decay = 0.5})};
  return options;
}

struct Validation : DataModule {
  std::optional<DataLoader> val_dataloader() override {
    return DataLoader(regression_rows(50, 52));
  }
};

TEST(Session, EqualsOneUnbrokenFitThoughTheHostDrawsNumbers) {
  for (const char* precision : {"32-true", "16-mixed", "O2"}) {
    Validation data;
    const TempDir whole_root;
    Regression whole(0.3);
    Trainer(session_options(whole_root, precision))
        .fit(whole, DataLoader(regression_rows(0, 24), {.batch_size = 3}), data.val_dataloader());

    const TempDir root;
    Regression sliced(0.3);
    FitSession session = Trainer(session_options(root, precision)).start_fit(sliced, data);
    std::set<double> draws;
    for (int64_t batch = 0; session.is_running(); ++batch) {
      draws.insert(at::rand({}).item<double>());
      session.train(regression_rows(batch % 8 * 3, batch % 8 * 3 + 3), batch % 8 == 7);
    }
    session.finish();
    EXPECT_EQ(draws.size(), 16);
    EXPECT_TRUE(sliced.flat_weights().equal(whole.flat_weights())) << precision;
    EXPECT_FALSE(sliced.flat_weights().equal(Regression().flat_weights()));
    EXPECT_EQ(read_text(root / "version_0/metrics.csv"),
              read_text(whole_root / "version_0/metrics.csv"));
  }
}

TEST(Session, GoesOnFromACheckpointEvenInsideAWindow) {
  const auto train = [](const TempDir& root, int64_t begin, int64_t end) {
    Regression module(0.3);
    Trainer trainer(saving_in(root.path(), {.max_steps = 99, .accumulate_grad_batches = 2}));
    FitSession session = trainer.start_fit(module, {.ckpt_path = "last"});
    for (int64_t row = begin; row < end; ++row) session.train(regression_rows(row, row + 1));
    session.finish();
    return module.flat_weights();
  };
  const TempDir broken;
  Regression whole(0.3);
  fit(whole, DataLoader(regression_rows(0, 3), {.batch_size = 1}), {.accumulate_grad_batches = 2});
  EXPECT_TRUE(train(broken, 0, 3).equal(whole.flat_weights()));
  EXPECT_TRUE(train(broken, 3, 8).equal(train(TempDir(), 0, 8)));
}

TEST(Session, SavesTheTrainingsStateWhateverTheHostHasDoneSince) {
  const TempDir root;
  const fs::path path = root / "between.safetensors";
  const auto train = [&](int64_t begin, bool is_host_busy, const RunOptions& run) {
    Regression module(0.3);
    FitSession session = Trainer(quiet({.max_steps = 6})).start_fit(module, run);
    for (int64_t row = begin; row < 6; ++row) {
      session.train(regression_rows(row, row + 1));
      if (!is_host_busy) continue;
      EXPECT_EQ(module.is_training(), row == 0);
      module.eval();
      at::rand({3});
      if (row == 2) session.context().save_checkpoint(path, /*weights_only=*/false);
    }
    session.finish();
    return module.flat_weights();
  };
  const at::Tensor undisturbed = train(0, false, {});
  EXPECT_TRUE(train(0, true, {}).equal(undisturbed));
  EXPECT_TRUE(train(3, false, {.ckpt_path = path}).equal(undisturbed));
}

TEST(Session, KeepsItsBatchesThoughTheHostRefillsThemInInferenceMode) {
  const auto train = [](bool refills) {
    Regression module;
    module.optimizers = [&]() -> Optimizers {
      return std::make_unique<torch::optim::LBFGS>(module.parameters(),
                                                   torch::optim::LBFGSOptions(0.1).max_iter(3));
    };
    FitSession session = Trainer(quiet({.accumulate_grad_batches = 2})).start_fit(module);
    const c10::InferenceMode inference(refills);
    const Batch buffer = regression_rows(0, 2);
    for (int64_t row = 0; row < 8; row += 2) {
      const Batch fresh = regression_rows(row, row + 2);
      for (const char* name : {"x", "y"}) buffer[name].copy_(fresh[name]);
      session.train(refills ? buffer : fresh);
    }
    session.finish();
    return module.flat_weights();
  };
  EXPECT_TRUE(train(true).equal(train(false)));
}

TEST(Session, SaysWhenItTakesNoMoreBatches) {
  Probe probe;
  const Batch batch = {{"g", at::ones({1})}};
  Trainer trainer(quiet({.max_steps = 2}));
  FitSession session = trainer.start_fit(probe);
  EXPECT_TRUE(session.train(batch));
  EXPECT_THAT(error_of([&] { trainer.validate(probe, gradients_of({1})); }),
              HasSubstr("in the middle of another Trainer call"));
  EXPECT_FALSE(session.train(batch));
  EXPECT_THAT(error_of([&] { session.train(batch); }), HasSubstr("the fit has ended"));
  session.finish();
  EXPECT_THAT(error_of([&] { session.train(batch); }), HasSubstr("has finished or failed"));
  EXPECT_EQ(probe.w.item<double>(), -2);
}

TEST(Session, LetsGoOfTheModuleWhenABatchFailsOrItIsDropped) {
  Probe probe;
  Trainer trainer(quiet({.precision = "O2", .amp = {.init_scale = 8}}));
  FitSession session = trainer.start_fit(probe);
  EXPECT_EQ(probe.w.scalar_type(), at::kHalf);
  EXPECT_THAT(error_of([&] { session.train({{"other", at::ones({1})}}); }), HasSubstr("reads 'g'"));
  EXPECT_FALSE(session.is_running());
  EXPECT_EQ(probe.w.scalar_type(), at::kFloat);
  trainer.start_fit(probe).train({{"g", at::ones({1})}});
  EXPECT_EQ(probe.w.scalar_type(), at::kFloat);
  EXPECT_EQ(probe.w.item<double>(), -1);
}

}  // namespace
}  // namespace fulmen::test
