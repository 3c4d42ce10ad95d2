// Which files ModelCheckpoint keeps, and when EarlyStopping stops, is compared with Lightning in
// trainer/loop_test.cpp.
#include <fulmen/core/formats/safetensors.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

class Callbacks : public testing::Test {
 protected:
  // An epoch of one step for each score; after epoch n the weight is -n.
  Metrics fit_scoring(const std::vector<double>& scores,
                      const std::shared_ptr<Callback>& callback) {
    probe.validate = [&](const Batch& /*batch*/) {
      probe.log("val/loss", scores.at(probe.context().current_epoch()));
    };
    return Trainer({.max_epochs = std::ssize(scores),
                    .default_root_dir = folder.path(),
                    .callbacks = {callback}})
        .fit(probe, gradients_of({1}), gradients_of({1}));
  }
  static double weight_in(const fs::path& checkpoint) {
    return read_safetensors(checkpoint).tensor("model.w").item<double>();
  }

  TempDir folder;
  Probe probe;
};

TEST_F(Callbacks, ModelCheckpointKeepsTheBestWeightsBesideTheNewest) {
  const auto saver = std::make_shared<ModelCheckpoint>(
      ModelCheckpointOptions{.filename = "{val/loss:.1f}", .monitor = "val/loss"});
  fit_scoring({kNan, 3, 1, 2}, saver);
  const fs::path best = folder / "version_0/checkpoints/val_loss=1.0.safetensors";
  EXPECT_EQ(saver->best_model_path(), best);
  EXPECT_EQ(saver->best_model_score(), 1);
  EXPECT_EQ(weight_in(best), -3);
  EXPECT_EQ(weight_in(best.parent_path() / "last.safetensors"), -4);
  EXPECT_EQ(std::distance(fs::directory_iterator(best.parent_path()), {}), 2);
}

TEST_F(Callbacks, ModelCheckpointLeavesOthersFilesInItsFolderAlone) {
  folder.write("shared/best.safetensors", "theirs");
  fit_scoring({1, 1},
              std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.dirpath = folder / "shared",
                                                                       .filename = "best",
                                                                       .save_last = true,
                                                                       .save_weights_only = true}));
  EXPECT_EQ(read_text(folder / "shared/best.safetensors"), "theirs");
  EXPECT_EQ(read_safetensors(folder / "shared/best-v1.safetensors").tensors().size(), 1);
  EXPECT_EQ(weight_in(folder / "shared/last.safetensors"), -2);
}

TEST_F(Callbacks, ModelCheckpointSavesTheWeightsOfAFailedRun) {
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    if (probe.moved() == 2) throw Error("failed");
    return probe.w * 1;
  };
  const auto saver = std::make_shared<ModelCheckpoint>(
      ModelCheckpointOptions{.save_on_exception = true, .every_n_epochs = 9});
  EXPECT_EQ(error_of([&] { fit_scoring({1, 1, 1}, saver); }), "failed");
  EXPECT_EQ(weight_in(folder / "version_0/checkpoints/epoch=2-step=2.safetensors"), -2);
}

TEST_F(Callbacks, EarlyStoppingStopsAtANan) {
  fit_scoring({2, kNan, 1, 0},
              std::make_shared<EarlyStopping>(EarlyStoppingOptions{.monitor = "val/loss"}));
  EXPECT_EQ(probe.moved(), 2);
}

TEST_F(Callbacks, AMisspelledMonitorGetsASuggestion) {
  EXPECT_THAT(error_of([&] {
                fit_scoring({1, 1}, std::make_shared<EarlyStopping>(
                                        EarlyStoppingOptions{.monitor = "val_loss"}));
              }),
              HasSubstr("EarlyStopping monitors 'val_loss', which has not been logged. Did you "
                        "mean 'val/loss'?"));
  EXPECT_THAT(error_of([&] {
                fit_scoring({1, 1}, std::make_shared<ModelCheckpoint>(
                                        ModelCheckpointOptions{.monitor = "val_loss"}));
              }),
              HasSubstr("Did you mean 'val/loss'?"));
}

}  // namespace
}  // namespace fulmen::test
