// An option or an input takes effect, or fulmen says that it does not.
#include <fulmen/data/text/text_data.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>

#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using Words = std::vector<std::string>;

// Three epochs of four steps, with no validation data.
class UnusedOption : public testing::Test {
 protected:
  Result fit_with(const std::string& line) const {
    std::istringstream words("--data.batch_size 40 " + line);
    return run_in(root, "fit", mlp_config(), {std::istream_iterator<std::string>(words), {}});
  }

  TempDir root;
  const std::string validating = "--data.allow_overlap true --data.val " +
                                 (mlp_config().parent_path() / "data.safetensors").string();
};

TEST_F(UnusedOption, IsNamed) {
  const std::string callback = "--trainer.callbacks";
  const std::vector<std::array<std::string, 2>> cases = {
      {"--trainer.gradient_clip_algorithm value",
       "algorithm has no effect without gradient_clip_v"},
      {"--trainer.gradient_clip_algorithm norm", "algorithm has no effect without gradient_clip_v"},
      {"--trainer.gradient_clip_norm_type 1", "norm_type has no effect without"},
      {"--trainer.min_epochs 4", "min_epochs has no effect past the run's end"},
      {"--trainer.min_steps 13", "min_steps has no effect past the run's end"},
      {"--trainer.log_every_n_steps 13", "Lower trainer.log_every_n_steps"},
      {"--trainer.val_check_interval 2", "val_check_interval has no effect without validation"},
      {validating + " --trainer.check_val_every_n_epoch 4",
       "Lower trainer.check_val_every_n_epoch"},
      {validating + " --trainer.max_steps 2 --trainer.val_check_interval 3",
       "Lower trainer.val_check_interval"},
      {"--trainer.overfit_batches 1 --trainer.limit_train_batches 2", "beside overfit_batches"},
      {"--trainer.benchmark true", "trainer.benchmark is not used"},
      {"--trainer.strategy.bucket_cap_mb 1", "trainer.strategy and its options are not used"},
      {"--data.pin_memory true", "no use for data.init_args.pin_memory"},
      {"--data.num_workers 4 --data.prefetch 0", "num_workers has no effect while prefetch is 0"},
      {"--amp.keep_fp32 layers", "amp.keep_fp32 is not used"},
      {"--weights_path null --weights_strict false", "weights_strict has no effect"},
      {"--optimizer.dampening 0.5", "dampening has no effect without momentum"},
      {"--lr_scheduler StepLR --lr_scheduler.step_size 3 --lr_scheduler.interval epoch",
       "interval to step"},
      {"--lr_scheduler MultiStepLR --lr_scheduler.milestones 20 --lr_scheduler.interval step",
       "needs at least 21 of them, but the run has 12"},
      {callback + " ZClip", "ZClip has no effect"},
      {callback + " SpikeDetection " + callback + ".warmup 4", "SpikeDetection has no effect"},
      {callback + " ThroughputMonitor " + callback + ".available_flops 1",
       "without flops_per_batch"},
      {callback + " GradientAccumulationScheduler " + callback + R"(.scheduling {"3":2})",
       "accumulation has no effect"},
      {callback + " LearningRateMonitor --trainer.logger false",
       "LearningRateMonitor has no effect"},
      {"--trainer.logger CSVLogger --trainer.logger.name mine", "save_dir"},
      {"--trainer.max_time 00:00:00:00 --trainer.min_epochs 2", "goes on until min_epochs"}};
  for (const auto& [line, message] : cases) {
    const Result result = fit_with(line);
    EXPECT_TRUE(succeeded(result)) << line;
    EXPECT_THAT(result.err, HasSubstr(message)) << line;
  }
}

TEST_F(UnusedOption, IsNotClaimedOfOneThatHasAnEffect) {
  for (const std::string& line :
       Words{"--trainer.gradient_clip_algorithm value --trainer.gradient_clip_val 1",
             "--trainer.min_epochs 3 --trainer.min_steps 12 --trainer.log_every_n_steps 12",
             validating + " --trainer.check_val_every_n_epoch 3 --trainer.val_check_interval 2",
             "--lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.1 --lr_scheduler.interval step",
             "--lr_scheduler CosineAnnealingLR --lr_scheduler.T_max 3",
             "--lr_scheduler StepLR --lr_scheduler.step_size 2",
             "--lr_scheduler StepLR --lr_scheduler.step_size 9 --trainer.fast_dev_run 1",
             "--trainer.callbacks UnitwiseClip --trainer.callbacks.exclude *.bias"})
    EXPECT_THAT(fit_with(line).err, Not(HasSubstr("warning"))) << line;
  EXPECT_THAT(run({"fit", "--config", root / "version_3/config.yaml"}).err,
              Not(HasSubstr("warning")));
}

TEST_F(UnusedOption, IsNotClaimedOfWhatACommandHasSetAsideItself) {
  for (const Words& command :
       {Words{"lr-find", "--num_training=9"}, Words{"compare", "--tolerance=1"}}) {
    const Result result =
        run_in(root, command[0], mlp_config(),
               {command[1], "--data.val", mlp_config().parent_path() / "data.safetensors",
                "--data.allow_overlap=true", "--trainer.val_check_interval=2",
                "--trainer.callbacks=LearningRateMonitor"});
    EXPECT_TRUE(succeeded(result));
    EXPECT_THAT(result.err, Not(HasSubstr("warning"))) << command[0];
  }
}

TEST_F(UnusedOption, AUrlIsNotTakenForAFolder) {
  for (const char* line :
       {"--trainer.callbacks ModelCheckpoint --trainer.callbacks.dirpath s3://b/c",
        "--trainer.default_root_dir gs://b", "--ckpt_path s3://b/c.ckpt", "--weights_path hf://b/c",
        "--config s3://b/c.yaml"}) {
    const Result result = fit_with(line);
    EXPECT_EQ(result.status, 2) << line;
    EXPECT_THAT(result.err, HasSubstr("only uses local paths")) << line;
  }
  EXPECT_TRUE(succeeded(fit_with("--trainer.default_root_dir file://" + (root / "in").string())));
  EXPECT_TRUE(fs::exists(root / "in/version_0"));
}

TEST(EvalMode, BeforeAFitIsRefusedForTheWholeModuleAndNamedForAPartThatTrains) {
  Probe probe;
  const auto dropout = probe.register_module("dropout", torch::nn::Dropout());
  const auto teacher = probe.register_module("teacher", torch::nn::Linear(1, 1));
  const auto messages = [&] { return stderr_of([&] { fit(probe, gradients_of({1}), {}); }); };
  for (const at::Tensor& parameter : teacher->parameters()) parameter.set_requires_grad(false);
  teacher->eval();
  EXPECT_THAT(messages(), IsEmpty());
  dropout->eval();
  EXPECT_THAT(messages(), HasSubstr("warning: the module 'dropout' is in eval mode"));
  probe.eval();
  EXPECT_THAT(error_of<InputError>(messages), HasSubstr("the module is in eval mode"));
}

TEST(TextFolder, FollowsLinksOnceAndNamesWhatItLeavesOut) {
  const TempDir root;
  fs::create_directories(root / "corpus");
  fs::create_directories(root / "elsewhere");
  root.write("corpus/a.txt", "aaaa");
  root.write("corpus/picture.png", std::string(4, '\0'));
  root.write("elsewhere/b.txt", "bbbbb");
  fs::create_directory_symlink("../elsewhere", root / "corpus/more");
  fs::create_directory_symlink("../elsewhere", root / "corpus/twice");
  fs::create_directory_symlink("../corpus", root / "elsewhere/back");
  fs::create_symlink("gone", root / "corpus/broken");
  EXPECT_THAT(error_of<InputError>([&] { TextData({.path = root / "corpus"}).setup(Stage::fit); }),
              AllOf(HasSubstr("corpus/broken: cannot be read"), HasSubstr("data.exclude")));
  TextData data(
      {.path = root / "corpus", .exclude = {"broken"}, .block_size = 1, .val_fraction = 0.01});
  EXPECT_THAT(stderr_of([&] { data.setup(Stage::fit); }),
              AllOf(HasSubstr("corpus/twice is left out"), HasSubstr("more/back is left out"),
                    HasSubstr("picture.png"), HasSubstr("data.val_fraction has no effect")));
  EXPECT_EQ(data.train_dataloader().value().dataset()->size(), 8);
}

}  // namespace
}  // namespace fulmen::test
