// A decision uses a metric once, and only for the weights that it measured.
#include <fulmen/callbacks/ema_weight_averaging.h>
#include <fulmen/core/formats/safetensors.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

// w rises by 1 in each step, and val_loss is (w - 4)².
struct Climber : Probe {
  Climber() {
    validate = [this](const Batch& /*batch*/) { log("val_loss", w.sub(4).square().sum()); };
  }
  void on_validation_epoch_end(Context& /*context*/) override { log("val_w", w.sum()); }
  void on_train_epoch_end(Context& /*context*/) override { w.data().mul_(shrinking); }
  double shrinking = 1;
};

class Decision : public testing::Test {
 protected:
  Metrics climb(TrainerOptions options, size_t batches, const RunOptions& run = {}) {
    options.default_root_dir = root.path();
    options.enable_progress_bar = options.enable_model_summary = false;
    return Trainer(options).fit(climber, gradients_of(std::vector<double>(batches, -1)),
                                gradients_of({0}), run);
  }
  static double weight_in(const std::optional<fs::path>& checkpoint) {
    return read_safetensors(checkpoint.value()).tensor("model.w").item<double>();
  }
  std::set<std::string> kept_names() const {
    std::set<std::string> names;
    for (const fs::path& path : fs::directory_iterator(root / "version_0/checkpoints"))
      names.insert(path.stem());
    names.erase("last");
    return names;
  }

  TempDir root;
  Climber climber;
};

TEST_F(Decision, OfAPlateauScheduleCountsEachValidationOnce) {
  climber.validate = [&](const Batch& /*batch*/) { climber.log("val_loss", 99 - climber.moved()); };
  for (const Interval interval : {Interval::epoch, Interval::step}) {
    const auto schedule = made<ReduceLROnPlateau>({.factor = 0.5, .patience = 2});
    EXPECT_EQ(climb({.max_epochs = 20, .check_val_every_n_epoch = 4}, 1,
                    {.lr_scheduler = schedule, .interval = interval})
                  .at("lr"),
              1);
  }
}

TEST_F(Decision, OfEarlyStoppingCountsEachValidationOnce) {
  const auto stopper =
      made<EarlyStopping>({.monitor = "val_loss", .patience = 2, .check_on_train_epoch_end = true});
  climb({.max_epochs = 30, .check_val_every_n_epoch = 4, .callbacks = {stopper}}, 1);
  EXPECT_EQ(climber.moved(), 12);
}

TEST_F(Decision, OfEarlyStoppingCountsAnEpochsMeanOnce) {
  climber.step = [&](const Batch& batch, int64_t /*index*/) {
    climber.log("mean", -climber.moved(), {.on_step = false, .on_epoch = true});
    return (batch["g"] * climber.w).sum();
  };
  const auto stopper =
      made<EarlyStopping>({.monitor = "mean", .patience = 2, .mode = "min", .strict = false});
  climb({.max_epochs = 3, .val_check_interval = BatchCount(1), .callbacks = {stopper}}, 4);
  EXPECT_EQ(climber.moved(), 12);
}

TEST_F(Decision, OfModelCheckpointWaitsForTheValidationOfItsStep) {
  for (const int64_t every : {1, 2, 3}) {
    climber.w.data().zero_();
    const auto saver = made<ModelCheckpoint>({.monitor = "val_loss", .every_n_train_steps = every});
    climb({.max_epochs = 1, .val_check_interval = BatchCount(2), .callbacks = {saver}}, 8);
    EXPECT_EQ(weight_in(saver->best_model_path()), 4) << every;
    EXPECT_EQ(saver->best_model_score(), 0);
  }
}

TEST_F(Decision, OfModelCheckpointPassesOverWeightsThatWereNotValidated) {
  const auto saver = made<ModelCheckpoint>({.filename = "{step}",
                                            .monitor = "val_loss",
                                            .save_top_k = 3,
                                            .save_on_train_epoch_end = true});
  climb({.max_steps = 11, .check_val_every_n_epoch = 2, .callbacks = {saver}}, 2);
  EXPECT_THAT(kept_names(), ElementsAre("step=4", "step=8"));
}

TEST_F(Decision, OfModelCheckpointPutsNoOldScoreIntoAName) {
  const auto saver = made<ModelCheckpoint>(
      {.filename = "{step}-{val_loss}", .save_top_k = -1, .every_n_train_steps = 3});
  climb({.max_epochs = 1, .val_check_interval = BatchCount(2), .callbacks = {saver}}, 7);
  EXPECT_THAT(kept_names(), ElementsAre("step=3-val_loss=nan", "step=6-val_loss=4"));
}

TEST_F(Decision, OfModelCheckpointPrecedesAHookThatChangesTheWeights) {
  climber.shrinking = 0.5;
  const auto saver = made<ModelCheckpoint>({.monitor = "val_loss"});
  climb({.max_epochs = 2, .callbacks = {saver}}, 4);
  EXPECT_EQ(weight_in(saver->best_model_path()), 4);
}

TEST_F(Decision, OfModelCheckpointIsForTheAverageThatWasValidated) {
  const auto saver =
      made<ModelCheckpoint>({.monitor = "val_w", .mode = "max", .save_on_train_epoch_end = true});
  const auto average = made<EMAWeightAveraging>({.decay = 0.5, .update_starting_at_epoch = 0});
  climb({.max_epochs = 1, .callbacks = {average, saver}}, 2);
  EXPECT_EQ(saver->best_model_score(), 1.5);
  EXPECT_EQ(weight_in(saver->best_model_path()), 1.5);
  EXPECT_EQ(climber.moved(), 1.75);
}

TEST_F(Decision, OfYourOwnCanTellWhenAMetricWasMeasured) {
  std::vector<std::pair<int64_t, bool>> seen;
  const auto spy = std::make_shared<Spy>();
  spy->epoch_end = [&](Context& context) {
    if (const auto measured = context.measurement("val_loss"))
      seen.emplace_back(measured->batches, measured->is_current);
  };
  climb({.max_epochs = 3, .check_val_every_n_epoch = 2, .callbacks = {spy}}, 5);
  EXPECT_THAT(seen, ElementsAre(std::pair(10, true), std::pair(10, false)));
}

TEST_F(Decision, ToStopBeforeMinEpochsAddsNoRows) {
  const auto stopper = made<EarlyStopping>({.monitor = "val_loss", .patience = 1});
  climb({.max_epochs = 20, .min_epochs = 10, .log_every_n_steps = 10, .callbacks = {stopper}}, 10);
  EXPECT_EQ(rows_with(root / "version_0/metrics.csv", "step_skipped").size(), 10);
}

TEST(CheckpointName, ShowsNoScoreBeforeTheFirstValidation) {
  const TempDir root;
  Probe probe;
  probe.validate = [&](const Batch& /*batch*/) { probe.log("val_loss", 1); };
  const auto saver = made<ModelCheckpoint>(
      {.filename = "{step}-{val_loss:.1f}", .save_top_k = -1, .every_n_train_steps = 1});
  Trainer({.max_epochs = 1, .default_root_dir = root.path(), .callbacks = {saver}})
      .fit(probe, gradients_of({1, 1}), gradients_of({1}));
  EXPECT_TRUE(fs::exists(root / "version_0/checkpoints/step=1-val_loss=nan.safetensors"));
  EXPECT_TRUE(fs::exists(root / "version_0/checkpoints/step=2-val_loss=1.0.safetensors"));
}

TEST(Ema, KeepsWhatAModuleStoresAfterValidation) {
  struct Calibrated : Probe {
    void on_validation_epoch_end(Context& /*context*/) override { threshold.fill_(7); }
    void on_validation_end(Context& /*context*/) override { seen = threshold.item<double>(); }
    at::Tensor threshold = register_buffer("threshold", at::zeros({1}));
    double seen = 0;
  } module;
  Trainer(quiet({.num_sanity_val_steps = 0, .callbacks = {made<EMAWeightAveraging>({})}}))
      .fit(module, gradients_of({1}), gradients_of({1}));
  EXPECT_EQ(module.seen, 7);
}

}  // namespace
}  // namespace fulmen::test
