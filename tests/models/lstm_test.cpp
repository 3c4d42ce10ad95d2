#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// Guessing at random gives ln 256, which is 5.55.
double lstm_loss(const std::string& precision, const std::string& clip) {
  const TempDir folder;
  EXPECT_TRUE(
      succeeded(run_in(folder, "fit", source_path("configs/lstm.yaml"),
                       {"--data.path", source_path("LICENSE"), "--data.block_size=16",
                        "--trainer.max_steps=100", "--trainer.val_check_interval=100",
                        "--trainer.callbacks=[]", "--model.hidden_size=64", "--optimizer.lr=100",
                        "--trainer.precision", precision, "--trainer.gradient_clip_val", clip})));
  return rows_with(folder / "version_0/metrics.csv", "val_loss").back().at("val_loss");
}

TEST(Lstm, TrainsInEveryPrecision) {
  for (const std::string& precision : precisions())
    EXPECT_LT(lstm_loss(precision, "0.25"), 3) << precision;
}

TEST(Lstm, DivergesWithoutItsClip) { EXPECT_GT(lstm_loss("32-true", "0"), 5.55); }

}  // namespace
}  // namespace fulmen::test
