// tests/python/test_pictures.py compares the pixels with torchvision's, for each kind of file.
#include <fulmen/data/images/image_files.h>

#include "support/data_files.h"
#include "support/pictures.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

class OnPictures : public testing::Test {
 protected:
  OnPictures() {
    seed_everything(0);
    write_pictures(inputs / "train/night", 12, 0);
    write_pictures(inputs / "train/=day", 12, 150);
  }
  Result fit_with(const std::vector<std::string>& more = {}) const {
    return run_in(root, "fit", config, more);
  }
  void expect_refusal(const std::vector<std::string>& more, const std::string& message) const {
    const Result result = fit_with(more);
    EXPECT_EQ(result.status, 2);
    EXPECT_THAT(result.err, HasSubstr(message));
    EXPECT_TRUE(fs::is_empty(root.path()));
  }

  TempDir inputs;
  TempDir root;
  fs::path config = inputs.write("run.yaml", R"(seed_everything: 1
trainer: {max_epochs: 3}
model: Mlp
data:
  class_path: ImageFolderData
  init_args: {train: train, val_fraction: 0.25, size: 8, batch_size: 4}
)");
};

TEST_F(OnPictures, GivesTheSameRunWithAnyWorkersAndBesideStrayFiles) {
  ASSERT_TRUE(succeeded(fit_with()));
  fs::create_directories(inputs / "train/.ipynb_checkpoints");
  for (const char* name : {".DS_Store", "night/.DS_Store", "night/._0.png", "night/Thumbs.db",
                           "README.txt", ".ipynb_checkpoints/0.png"})
    inputs.write(fs::path("train") / name, "stray");
  ASSERT_TRUE(succeeded(fit_with({"--data.num_workers=3"})));
  EXPECT_THAT(differences(read_safetensors(last_of(root, 0)), read_safetensors(last_of(root, 1))),
              IsEmpty());
}

TEST_F(OnPictures, KnowsAPictureByItsBytesWhereItsNameDoesNotTell) {
  const fs::path night = inputs / "train/night";
  fs::rename(night / "0.png", night / "0");
  fs::rename(night / "1.png", night / "1.png?size=large");
  fs::copy(night / "2.png", night / "2.png.bak");
  inputs.write("train/night/README", "BMW, at night");
  EXPECT_EQ(detail::ImageFiles(night, {.max_pixels = 1000}).names.size(), 12);
  inputs.write("train/night/scan.TIFF", "II*");
  expect_refusal({}, "scan.TIFF: the picture cannot be read: it is no JPEG, PNG or WebP file");
}

TEST_F(OnPictures, PredictsFileAndClassNamesFromTheCheckpointAlone) {
  ASSERT_TRUE(succeeded(fit_with()));
  fs::remove_all(inputs / "train");
  write_pictures(inputs / "new", 1, 0);
  write_pictures(inputs / "new/a, b", 1, 150);
  ASSERT_TRUE(
      succeeded(run({"predict", "--ckpt_path", last_of(root), "--data.predict", inputs / "new"})));
  EXPECT_THAT(read_text(root / "version_1/predictions.csv"),
              testing::MatchesRegex("file,prediction,probability_=day,probability_night\n"
                                    "0.png,night,[^\n]*\n\"a, b/0.png\",'=day,[^\n]*\n"));
}

TEST_F(OnPictures, KeepsTheLabelsWhereTheValidationFolderLacksAClass) {
  write_pictures(inputs / "val/night", 5, 0);
  ASSERT_TRUE(succeeded(fit_with({"--data.val", inputs / "val", "--data.val_fraction=0"})));
  EXPECT_EQ(rows_with(root / "version_0/metrics.csv", "val_acc").back().at("val_acc"), 1);
}

TEST_F(OnPictures, RefusesBadInputBeforeARunFolderIsMade) {
  write_pictures(inputs / "val/nihgt", 1, 0);
  expect_refusal({"--data.val", inputs / "val"}, "Did you mean 'night'?");
  expect_refusal({"--data.train", inputs.path()}, "holds 'train' beside other splits");
  expect_refusal({"--data.train", inputs / "train/night"}, "has 0 folder(s) with pictures");
  expect_refusal({"--data.max_pixels=191"}, "has 16 x 12 pixels, and data.max_pixels is 191");
  expect_refusal({"--model=ResNet", "--model.num_classes=2"}, "model.in_channels");
  fs::resize_file(inputs / "train/night/3.png", 200);
  expect_refusal({}, "night/3.png: the picture cannot be read");
  EXPECT_TRUE(succeeded(fit_with({"--data.skip_damaged=true"})));
}

}  // namespace
}  // namespace fulmen::test
