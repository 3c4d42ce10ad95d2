#include <fulmen/callbacks/learning_rate_monitor.h>
#include <fulmen/trainer/csv_logger.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

class Logging : public testing::Test {
 protected:
  // Batches of {1, 3} and {8}: their means are 2 and 8, and the mean of all three is 4.
  Metrics fit_logging(TrainerOptions options = {}) {
    options = quiet(options);
    options.logger = true;
    options.log_every_n_steps = 1;
    options.default_root_dir = folder.path();
    return Trainer(options).fit(probe, gradients_of({1, 3, 8}, 2), gradients_of({1, 3, 8}, 2));
  }
  void in_training(const std::function<void(const at::Tensor&)>& log) {
    probe.step = [this, log](const Batch& batch, int64_t /*index*/) {
      log(batch["g"].mean());
      return probe.w * 1;
    };
  }
  std::vector<double> logged(const std::string& name) const {
    return column_of(rows_with(csv, name), name);
  }

  TempDir folder;
  fs::path csv = folder / "version_0/metrics.csv";
  Probe probe;
};

TEST_F(Logging, IsPerStepInTrainingAndPerEpochInValidation) {
  in_training([&](const at::Tensor& value) { probe.log("train", value); });
  probe.validate = [&](const Batch& batch) { probe.log("val", batch["g"].mean()); };
  fit_logging({.max_epochs = 2});
  EXPECT_THAT(logged("train"), ElementsAre(2, 8, 2, 8));
  EXPECT_THAT(rows_with(csv, "val"), ElementsAre(Row{{"step", 1}, {"epoch", 0}, {"val", 4}},
                                                 Row{{"step", 3}, {"epoch", 1}, {"val", 4}}));
  EXPECT_EQ(rows_with(csv, "train").at(2), (Row{{"step", 2},
                                                {"epoch", 1},
                                                {"train", 2},
                                                {"lr", 1},
                                                {"grad_norm", 1},
                                                {"loss_scale", 1},
                                                {"step_skipped", 0}}));
}

TEST_F(Logging, BothWaysGetsLightningsSuffixes) {
  in_training([&](const at::Tensor& value) { probe.log("loss", value, {.on_epoch = true}); });
  EXPECT_EQ(fit_logging({.max_epochs = 2}).at("loss"), 4);
  EXPECT_THAT(logged("loss_step"), ElementsAre(2, 8, 2, 8));
  EXPECT_THAT(logged("loss_epoch"), ElementsAre(4, 4));
}

TEST_F(Logging, ReducesAsAsked) {
  probe.validate = [&](const Batch& batch) {
    const at::Tensor value = batch["g"].mean();
    probe.log("even", value, {.batch_size = 1});
    probe.log("sum", value, {.reduce = Reduce::sum});
    probe.log("min", value, {.reduce = Reduce::min});
    probe.log("max", -value, {.logger = false, .reduce = Reduce::max});
  };
  EXPECT_THAT(fit_logging(),
              testing::IsSupersetOf(Metrics{{"even", 5}, {"sum", 10}, {"min", 2}, {"max", -2}}));
  EXPECT_TRUE(logged("max").empty());
}

TEST_F(Logging, TakesAWindowsLastBatchAtFullPrecision) {
  in_training([&](const at::Tensor& value) { probe.log("third", value / 3); });
  fit_logging({.accumulate_grad_batches = 2});
  EXPECT_THAT(logged("third"), ElementsAre(8.0F / 3));
}

TEST_F(Logging, AtAnEpochsEndSeesThatEpochsMeans) {
  const auto spy = std::make_shared<Spy>();
  in_training([&](const at::Tensor& value) {
    probe.log("mean", value, {.on_step = false, .on_epoch = true});
  });
  spy->epoch_end = [](Context& context) { context.log("twice", 2 * context.metrics().at("mean")); };
  fit_logging({.callbacks = {spy}});
  EXPECT_THAT(logged("twice"), ElementsAre(8));
}

TEST_F(Logging, CannotOverwriteTheTrainersColumns) {
  in_training([&](const at::Tensor& value) { probe.log("lr", value); });
  EXPECT_THAT(stderr_of([&] { fit_logging(); }), HasSubstr("log(\"lr\") is dropped"));
  EXPECT_THAT(logged("lr"), ElementsAre(1, 1));
}

TEST_F(Logging, RefusesATensorOfSeveralValues) {
  probe.validate = [&](const Batch& batch) { probe.log("all", batch["g"]); };
  EXPECT_THAT(error_of([&] { fit_logging(); }),
              HasSubstr("log(\"all\"): the tensor holds 2 values"));
}

TEST_F(Logging, KeepsNamesAsText) {
  in_training([&](const at::Tensor& value) { probe.log("=a,\"b\"\nc", value); });
  probe.validate = [&](const Batch& /*batch*/) { probe.log("later", 7); };
  fit_logging();
  EXPECT_EQ(read_text(csv),
            "step,epoch,lr,grad_norm,loss_scale,step_skipped,\"'=a,\"\"b\"\"\nc\",later\n"
            "0,0,1,1,1,0,2,\n1,0,1,1,1,0,8,\n1,0,,,,,,7\n");
}

TEST_F(Logging, ReachesEveryLogger) {
  struct Steps : Logger {
    void log_metrics(const Metrics& /*metrics*/, int64_t step) override { seen.push_back(step); }
    std::vector<int64_t> seen;
  };
  const auto steps = std::make_shared<Steps>();
  fit_logging({.loggers = {steps, std::make_shared<CSVLogger>(
                                      CSVLoggerOptions{.save_dir = folder.path()})}});
  EXPECT_THAT(steps->seen, ElementsAre(0, 1));
  EXPECT_EQ(read_text(folder / "lightning_logs/version_0/metrics.csv"), read_text(csv));
}

TEST_F(Logging, LearningRateMonitorNamesEachGroup) {
  const at::Tensor other = probe.register_parameter("other", at::zeros({1}));
  probe.optimizers = [&] {
    return std::make_unique<AdamW>(std::vector<ParameterGroup>{{{probe.w}}, {{other}, 0.5, 0.25}});
  };
  fit_logging({.callbacks = {std::make_shared<LearningRateMonitor>(
                   LearningRateMonitorOptions{.log_momentum = true, .log_weight_decay = true})}});
  EXPECT_THAT(rows_with(csv, "lr").at(0),
              testing::IsSupersetOf(Row{{"lr-AdamW/pg1", 1e-3},
                                        {"lr-AdamW/pg2", 0.5},
                                        {"lr-AdamW/pg2-momentum", 0.9},
                                        {"lr-AdamW/pg2-weight_decay", 0.25}}));
}

TEST(Progress, IsPlainLinesOffATerminalAfterASummary) {
  Probe probe(1000);
  const auto shared = std::make_shared<Probe>(234);
  probe.register_module("first", shared);
  probe.register_module("second", shared);
  probe.validate = [&](const Batch& /*batch*/) { probe.log("score", 0.5, {.prog_bar = true}); };
  const std::string shown = stderr_of([&] {
    Trainer(
        {.precision = "16-mixed", .max_epochs = 1, .enable_checkpointing = false, .logger = false})
        .fit(probe, gradients_of({kNan, 1, 1}), gradients_of({1}));
  });
  EXPECT_THAT(
      shown,
      AllOf(testing::ContainsRegex("second +Probe +234 +train"), HasSubstr("1,234 parameters"),
            testing::ContainsRegex(
                "step 3/3  [0-9.]+/s  0:00 left  loss -1000  scale 32768  skipped 1  score 0.5\n"),
            Not(HasSubstr("\r"))));
}

}  // namespace
}  // namespace fulmen::test
