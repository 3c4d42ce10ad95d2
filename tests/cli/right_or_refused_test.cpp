// What a config leaves open is settled rightly, or refused before a run folder is made.
#include <fulmen/core/metric_mode.h>
#include <fulmen/data/batch.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>

#include <cstdlib>

#include "support/archives.h"
#include "support/data_files.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// Three epochs of four steps.
class RightOrRefused : public testing::Test {
 protected:
  Result fit_with(const std::string& line) const {
    std::istringstream words("--data.batch_size 40 --trainer.log_every_n_steps 1 --data.val " +
                             (mlp_config().parent_path() / "data.safetensors").string() + " " +
                             line);
    return run_in(root, "fit", mlp_config(), {std::istream_iterator<std::string>(words), {}});
  }
  void expect_refusal(const std::string& line, const std::string& message) const {
    const Result result = fit_with(line);
    EXPECT_EQ(result.status, 2) << line;
    EXPECT_THAT(result.err, HasSubstr(message)) << line;
    EXPECT_TRUE(fs::is_empty(root.path())) << line;
  }
  static std::string callback(const std::string& name, const std::string& option) {
    return "--trainer.callbacks+ " + name + " --trainer.callbacks." + option;
  }

  TempDir root;
};

TEST_F(RightOrRefused, APatternThatMatchesNothing) {
  expect_refusal(callback("Freeze", "names layer.0"), "Did you mean 'layers.0'?");
  expect_refusal(callback("Freeze", "names layers.0 --trainer.callbacks.except x"),
                 "'x' in Freeze.except");
  expect_refusal(callback("Lora", "target_modules [layers.0,x]"), "'x' in Lora.target_modules");
  expect_refusal(callback("Recompute", "modules x"), "'x' in Recompute.modules");
  expect_refusal(callback("UnitwiseClip", "exclude x"), "'x' in UnitwiseClip's exclude");
  expect_refusal("--trainer.precision O2 --amp.keep_fp32 x", "'x' in amp.keep_fp32");
  expect_refusal("--trainer.precision fp8-mixed --amp.fp8_exclude x", "'x' in amp.fp8_exclude");
}

TEST_F(RightOrRefused, ACheckpointThatWasTrainedWithSuchAPatternStaysUsable) {
  ASSERT_TRUE(succeeded(fit_with(callback("Lora", "target_modules [layers.0,layers.1*]"))));
  State state = read_safetensors(last_of(root));
  std::string config = state.text("config");
  state.set_text("config", config.replace(config.find("layers.1*"), 9, "layers.1\", \"typo"));
  detail::write_checkpoint(last_of(root), state);
  EXPECT_TRUE(succeeded(run({"validate", "--ckpt_path", last_of(root)})));
  EXPECT_TRUE(succeeded(run({"fit", "--ckpt_path", last_of(root), "--trainer.max_epochs=4"})));
  EXPECT_EQ(run({"fit", "--ckpt_path", last_of(root), "--trainer.callbacks+=Freeze",
                 "--trainer.callbacks.names=new_typo"})
                .status,
            2);
}

TEST(MetricMode, IsWhatTheNameSays) {
  for (const char* name : {"val_acc", "val/top5_accuracy", "valAUROC", "val_f1_macro", "mIoU",
                           "R2Score", "map_50", "acc1", "val_acc/dataloader_idx_1", "step"})
    EXPECT_EQ(detail::mode_of(name, {}), "max") << name;
  for (const char* name : {"val_loss", "dice_loss", "top1_error", "MeanAbsoluteError", "val_rmse",
                           "logloss", "val_cross_entropy", "loss2"})
    EXPECT_EQ(detail::mode_of(name, {}), "min") << name;
  for (const char* name : {"score", "incorrect", "accumulated", "neg_mean_squared_error",
                           "acc_drop", "entropy", "mae_over_r2"}) {
    EXPECT_THROW(detail::mode_of(name, {}), OptionError) << name;
    EXPECT_EQ(detail::mode_of(name, "max"), "max");
  }
}

TEST_F(RightOrRefused, AMonitorWhoseNameDoesNotTellItsMode) {
  expect_refusal(callback("ModelCheckpoint", "monitor score"), "mode' is needed");
  expect_refusal(callback("EarlyStopping", "monitor score"), "mode' is needed");
  expect_refusal("--lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor score",
                 "mode' is needed");
  expect_refusal(callback("ModelCheckpoint", "mode max"), "Set its 'monitor'");
}

TEST(BestCheckpoint, IsNoneIfItsMetricWasNeverFinite) {
  const TempDir root;
  Probe probe;
  probe.validate = [&](const Batch& /*batch*/) { probe.log("val_loss", kNan); };
  TrainerOptions options = quiet({.callbacks = {made<ModelCheckpoint>({.monitor = "val_loss"})}});
  options.enable_checkpointing = true;
  options.default_root_dir = root.path();
  EXPECT_THAT(error_of([&] { Trainer(options).fit(probe, gradients_of({1}), gradients_of({1})); }),
              HasSubstr("'val_loss' was never finite"));
  EXPECT_TRUE(fs::exists(last_of(root)));
}

TEST(MetricMode, ARisingAccuracyIsAnImprovement) {
  const TempDir root;
  Probe probe;
  probe.validate = [&](const Batch& /*batch*/) { probe.log("val_acc", probe.moved()); };
  const auto saver = made<ModelCheckpoint>({.monitor = "val_acc"});
  TrainerOptions options =
      quiet({.max_epochs = 4,
             .callbacks = {saver, made<EarlyStopping>({.monitor = "val_acc", .patience = 1})}});
  options.enable_checkpointing = true;
  options.default_root_dir = root.path();
  Trainer(options).fit(
      probe, gradients_of({1}), gradients_of({1}),
      {.lr_scheduler = made<ReduceLROnPlateau>({.monitor = "val_acc", .patience = 0})});
  // Four steps at the full rate.
  EXPECT_EQ(saver->best_model_score(), 4);
}

TEST_F(RightOrRefused, AMetricInAFileNameThatIsNeverLogged) {
  const Result result = fit_with(callback("ModelCheckpoint", "filename a{val_los}"));
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("Did you mean 'val_loss'?"));
}

TEST_F(RightOrRefused, SchedulesWhoseOptionsCountStepsAdvanceByStep) {
  int version = 0;
  for (const std::string schedule :
       {"--lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.5",
        "--lr_scheduler WarmupCosineLR --lr_scheduler.warmup_steps 5"}) {
    ASSERT_TRUE(succeeded(fit_with(schedule)));
    ASSERT_TRUE(succeeded(fit_with(schedule + " --lr_scheduler.interval step")));
    EXPECT_EQ(logged(root, "lr", version), logged(root, "lr", version + 1)) << schedule;
    version += 2;
  }
}

TEST_F(RightOrRefused, AScheduleWhoseLengthsSuitTheOtherInterval) {
  for (const char* schedule :
       {"CosineAnnealingLR --lr_scheduler.T_max 12", "StepLR --lr_scheduler.step_size 4",
        "LinearLR --lr_scheduler.total_iters 10", "MultiStepLR --lr_scheduler.milestones [6,9]",
        "ExponentialLR --lr_scheduler.gamma 0.998", "WarmupCosineLR --lr_scheduler.total_steps 3",
        "OneCycleLR --lr_scheduler.max_lr 0.1 --lr_scheduler.total_steps 3"})
    expect_refusal(std::string("--lr_scheduler ") + schedule, "'lr_scheduler.interval' is needed");
  for (const char* trial : {"--trainer.max_epochs 30 --trainer.max_steps 9",
                            "--trainer.fast_dev_run 9", "--lr_scheduler.interval epoch"})
    EXPECT_TRUE(succeeded(
        fit_with(std::string("--lr_scheduler StepLR --lr_scheduler.step_size 4 ") + trial)));
}

class FromTheEnvironment : public testing::Test {
 protected:
  FromTheEnvironment() {
    setenv("FULMEN_TEST_TOKEN", "made-up-secret", 1);
    setenv("FULMEN_TEST_FILE", "private-name", 1);
    setenv("FULMEN_TEST_SIZE", "8", 1);
    inputs.write("private-name.txt", std::string(400, 'a'));
  }

  TempDir inputs;
  TempDir root;
  fs::path config = inputs.write("run.yaml", R"(seed_everything: 1
trainer: {max_steps: 2, logger: [TensorBoardLogger]}
model: {class_path: Lstm, init_args: {hidden_size: "${oc.env:FULMEN_TEST_SIZE}", max_new_tokens: 1}}
data:
  class_path: TextData
  init_args:
    path: ${oc.env:FULMEN_TEST_FILE,other}.txt
    block_size: 8
    prompts: ['${oc.env:FULMEN_TEST_TOKEN}', '\${a} \\${data.prompts[0]}!']
)");
};

TEST_F(FromTheEnvironment, TextIsInNoFileOfTheRun) {
  ASSERT_TRUE(succeeded(run_in(root, "fit", config)));
  ASSERT_TRUE(succeeded(run({"fit", "--ckpt_path", last_of(root), "--trainer.max_steps=3"})));
  ASSERT_TRUE(succeeded(run({"fit", "--config", root / "version_0/config.yaml"})));
  ASSERT_TRUE(succeeded(run({"report", root.path(), "--output", root / "report.html"})));
  root.write("printed.yaml", run_in(root, "fit", config, {"--print_config"}).out);
  for (const auto& entry : fs::recursive_directory_iterator(root.path())) {
    if (!entry.is_regular_file()) continue;
    const std::string bytes = read_text(entry.path());
    for (const char* value : {"made-up-secret", "private-name"})
      EXPECT_EQ(bytes.find(value), std::string::npos) << value << " in " << entry.path();
  }
  EXPECT_EQ(read_text(root / "version_2/config.yaml"), read_text(root / "version_0/config.yaml"));
}

TEST_F(FromTheEnvironment, ACheckpointReadsItAgainAndKeepsItsNumbers) {
  ASSERT_TRUE(succeeded(run_in(root, "fit", config)));
  unsetenv("FULMEN_TEST_SIZE");
  setenv("FULMEN_TEST_TOKEN", "another", 1);
  EXPECT_THAT(run({"predict", "--ckpt_path", last_of(root)}).out, HasSubstr(R"(${a} \another!)"));
  unsetenv("FULMEN_TEST_TOKEN");
  EXPECT_THAT(run({"predict", "--ckpt_path", last_of(root)}).err,
              HasSubstr("needs the environment variable FULMEN_TEST_TOKEN"));
  EXPECT_TRUE(succeeded(run({"predict", "--ckpt_path", last_of(root), "--data.prompts=a"})));
}

TEST_F(FromTheEnvironment, ABadValueIsNamedByItsReference) {
  for (const char* option : {"--trainer.max_steps", "--trainer.gradient_clip_algorithm"}) {
    EXPECT_THAT(run_in(root, "fit", config, {option, "${oc.env:FULMEN_TEST_TOKEN}"}).err,
                AllOf(HasSubstr("'${oc.env:FULMEN_TEST_TOKEN}'"), Not(HasSubstr("made-up"))));
  }
}

TEST_F(FromTheEnvironment, AMistypedReferenceIsNotTakenForText) {
  for (const char* prompt : {"${oc.env:FULMEN_TEST_UNSET}", "${data.pth}"})
    EXPECT_EQ(run_in(root, "fit", config, {"--data.prompts", prompt}).status, 2) << prompt;
}

}  // namespace
}  // namespace fulmen::test
