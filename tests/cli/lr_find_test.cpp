#include "support/process.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// The loss is 100 times the squared distance from 1, so SGD diverges from a rate of 0.01 on.
struct Bowl : Probe {
  Loss training_step(const Batch& /*batch*/, int64_t /*index*/) override {
    return (100 * (w - 1).square()).sum();
  }
};

class LrFind : public testing::Test {
 protected:
  Result find_with(std::vector<std::string> words) const {
    words.insert(words.end(), {"--model=Bowl", "--weights_path=null"});
    return run_in(folder, "lr-find", mlp_config(), words, App().add<Bowl>("Bowl"));
  }
  std::vector<double> curve(const std::string& column, int version = 0) const {
    return column_of(
        rows_with(folder / ("version_" + std::to_string(version)) / "lr_find.csv", column), column);
  }

  TempDir folder;
};

TEST_F(LrFind, SuggestsARateBelowTheOneThatDivergesAndPlotsIt) {
  const Result result = find_with({"--optimizer.momentum=0", "--trainer.gradient_clip_val=0"});
  ASSERT_TRUE(succeeded(result));
  const double rate = std::stod(result.out.substr(result.out.find("rate: ") + 6));
  EXPECT_THAT(rate, AllOf(testing::Gt(3e-4), testing::Lt(0.01)));
  EXPECT_THAT(result.out, HasSubstr("The loss took off"));
  EXPECT_LT(curve("lr").size(), 100);
  EXPECT_THAT(read_text(folder / "version_0/lr_find.svg"), HasSubstr("suggested: "));
  EXPECT_FALSE(fs::exists(folder / "version_0/checkpoints"));
}

TEST_F(LrFind, TriesEveryRateThoughStepsAreSkippedAndBatchesAccumulate) {
  ASSERT_TRUE(succeeded(find_with(
      {"--min_lr=1e-5", "--max_lr=5e-5", "--num_training=4", "--mode=linear",
       "--trainer.precision=O2", "--trainer.accumulate_grad_batches=3", "--trainer.max_steps=1"})));
  EXPECT_THAT(curve("lr"), testing::Pointwise(DoubleNear(1e-12), {1e-5, 3e-5, 4e-5, 5e-5}));
  EXPECT_EQ(curve("loss").front(), 100);
}

TEST_F(LrFind, GivesTheSameCurveOnTwoRanks) {
  for (const int ranks : {1, 2}) {
    ASSERT_TRUE(
        succeeded(Process({"lr-find", "--config", mlp_config(), "--num_training=30",
                           "--trainer.default_root_dir", folder.path(), "--trainer.devices",
                           std::to_string(ranks), "--data.batch_size", std::to_string(16 / ranks)})
                      .wait()));
  }
  EXPECT_THAT(curve("loss", 1), testing::Pointwise(DoubleNear(1e-4), curve("loss", 0)));
}

TEST_F(LrFind, KeepsTheCallbacksThatShapeTheStepAndSuggestsNothingFromNoise) {
  for (const char* batches : {"{0: 1}", "{0: 2}"}) {
    const Result result =
        run_in(folder, "lr-find", mlp_config(),
               {"--seed_everything=1", "--data.shuffle=true", "--max_lr=1e-6", "--num_training=50",
                "--trainer.callbacks=[ModelCheckpoint, GradientAccumulationScheduler]",
                "--trainer.callbacks.scheduling", batches});
    EXPECT_THAT(result.out, HasSubstr("There is no suggestion")) << result.err;
  }
  EXPECT_NEAR(curve("loss", 1)[0], (curve("loss", 0)[0] + curve("loss", 0)[1]) / 2, 1e-5);
}

TEST_F(LrFind, RefusesARangeThatIsNone) {
  EXPECT_THAT(find_with({"--min_lr=2"}).err, HasSubstr("must be above min_lr"));
  EXPECT_THAT(find_with({"--ckpt_path=last"}).err, HasSubstr("Use weights_path"));
  EXPECT_THAT(find_with({"--min-lr=1"}).err, HasSubstr("Did you mean 'min_lr'?"));
  EXPECT_THAT(run({"fit", "--max_epochs=1"}).err, HasSubstr("Did you mean 'trainer.max_epochs'?"));
  EXPECT_EQ(find_with({"--num_training=1"}).status, 2);
}

}  // namespace
}  // namespace fulmen::test
