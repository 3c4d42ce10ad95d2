#include <fulmen/data/idx_data.h>
#include <fulmen/models/mlp.h>
#include <fulmen/models/resnet.h>

#include <zlib.h>

#include "support/data_files.h"
#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// 8 x 8 images: of class 0 with a bright top half, of class 1 with a bright bottom half.
class ImageFolder : public testing::Test {
 protected:
  ImageFolder() {
    seed_everything(0);
    images = at::randint(64, {128, 8, 8}, at::kByte);
    images.slice(0, 0, 128, 2).narrow(1, 0, 4).add_(128);
    images.slice(0, 1, 128, 2).narrow(1, 4, 4).add_(128);
    const std::string labels = idx_bytes(at::arange(128, at::kInt).remainder(2), 0x0C);
    folder.write("train-labels-idx1-ubyte", labels);
    folder.write("t10k-labels.idx1-ubyte", labels);
    const std::string bytes = idx_bytes(images);
    folder.write("t10k-images.idx3-ubyte", bytes);
    gzFile zipped = gzopen((folder / "train-images-idx3-ubyte.gz").c_str(), "wb");
    gzwrite(zipped, bytes.data(), static_cast<unsigned>(bytes.size()));
    gzclose(zipped);
  }

  static Batch first_batch(std::optional<DataLoader> loader) {
    return loader ? loader->next().value_or(Batch()) : Batch();
  }

  TempDir folder;
  at::Tensor images;
};

TEST_F(ImageFolder, IsReadAlikeGzippedOrNotAndStandardized) {
  IdxData data({.path = folder.path(),
                .val_fraction = 0,
                .crop_padding = 0,
                .flip = false,
                .loader = {.batch_size = 128}});
  const Batch batch = first_batch(data.train_dataloader());
  EXPECT_TRUE(batch["x"].equal(first_batch(data.test_dataloader())["x"]));
  const at::Tensor pixels = images.to(at::kFloat).unsqueeze(1);
  EXPECT_TRUE(at::allclose(batch["x"], (pixels - pixels.mean()) / pixels.std(false), 1e-4, 1e-4));
  EXPECT_TRUE(batch["y"].equal(at::arange(128).remainder(2)));
}

TEST_F(ImageFolder, IsCroppedAndFlippedInTrainingOnly) {
  IdxData data({.path = folder.path(),
                .val_fraction = 0.25,
                .crop_padding = 1,
                .flip = true,
                .loader = {.batch_size = 128}});
  const at::Tensor plain = first_batch(data.test_dataloader())["x"];
  EXPECT_TRUE(first_batch(data.val_dataloader())["x"].equal(plain.slice(0, 96)));
  const at::Tensor varied = first_batch(data.train_dataloader())["x"];
  std::set<int64_t> forms;
  for (int64_t row = 0; row < 96; ++row) {
    int matches = 0;
    for (int64_t form = 0; form < 18; ++form) {
      const at::Tensor moved = plain[row].roll({form % 3 - 1, form / 3 % 3 - 1}, {1, 2});
      const at::Tensor candidate = form < 9 ? moved : moved.flip(2);
      if (!candidate.slice(1, 1, 7).slice(2, 1, 7).equal(varied[row].slice(1, 1, 7).slice(2, 1, 7)))
        continue;
      forms.insert(form);
      ++matches;
    }
    EXPECT_EQ(matches, 1) << row;
  }
  EXPECT_GE(forms.size(), 16);
}

TEST_F(ImageFolder, ThatIsDamagedOrAbsentIsExplained) {
  const auto error_with = [&](const std::string& name, const std::string& bytes) {
    folder.write(name, bytes);
    return error_of<InputError>([&] { IdxData({.path = folder.path()}).train_dataloader(); });
  };
  const std::string name = "train-images-idx3-ubyte.gz";
  const std::string zipped = read_text(folder / name);
  EXPECT_THAT(error_with(name, zipped.substr(0, zipped.size() / 2)),
              HasSubstr(name + ": cannot be read as IDX"));
  EXPECT_THAT(error_with(name, zipped.substr(0, zipped.size() - 3)), HasSubstr("damaged"));
  EXPECT_THAT(error_with(name, "<html>Not found</html>"), HasSubstr("another format"));
  EXPECT_THAT(error_with(name, idx_bytes(images.slice(0, 1))),
              HasSubstr("one label for each of the 127 images"));
  const Result absent =
      run_in(folder, "fit", source_path("configs/resnet.yaml"), {"--data.path", folder / "none"});
  EXPECT_EQ(absent.status, 2);
  EXPECT_THAT(absent.err, HasSubstr("apt install dataset-fashion-mnist"));
}

TEST_F(ImageFolder, TrainsTheResNetConfigInEveryPrecision) {
  for (const std::string& precision : precisions()) {
    const TempDir runs;
    ASSERT_TRUE(succeeded(
        run_in(runs, "fit", source_path("configs/resnet.yaml"),
               {"--data.path", folder.path(), "--data.val_fraction=0.25", "--data.batch_size=8",
                "--model.width=8", "--trainer.max_epochs=5", "--trainer.precision", precision})));
    EXPECT_GT(rows_with(runs / "version_0/metrics.csv", "val_acc").back().at("val_acc"), 0.9)
        << precision;
  }
}

TEST(ResNet, HasTorchvisionsNumbersOfParameters) {
  for (const auto& [depth, expected] :
       std::map<int64_t, int64_t>{{18, 11'689'512}, {34, 21'797'672}, {50, 25'557'032}}) {
    ResNet net({.depth = depth, .in_channels = 3, .num_classes = 1000, .stem = "imagenet"});
    int64_t count = 0;
    for (const at::Tensor& parameter : net.parameters()) count += parameter.numel();
    EXPECT_EQ(count, expected);
    EXPECT_TRUE(net.named_parameters().contains("layer2.0.downsample.1.bias"));
    EXPECT_EQ(net.forward(at::randn({2, 3, 40, 40})).sizes(), at::IntArrayRef({2, 1000}));
  }
}

// In batches of 3, they have two labels, none, and one.
Batch partly_labelled(at::IntArrayRef shape) {
  seed_everything(0);
  return {{"x", at::randn(shape)},
          {"y", at::tensor({0L, -100L, 2L, -100L, -100L, -100L, -100L, 1L, -100L})}};
}

TEST(IgnoredLabels, DoNotCountInTheWeightOfABatch) {
  const Batch batch = partly_labelled({9, 1, 4, 4});
  const Batch unlabelled = {{"x", batch["x"]}, {"y", at::full_like(batch["y"], -100)}};
  Mlp mlp({.sizes = {16, 3}});
  ResNet resnet({.depth = 8, .width = 2, .num_classes = 3, .label_smoothing = 0.1});
  for (Module* module : std::initializer_list<Module*>{&mlp, &resnet}) {
    EXPECT_EQ(module->training_step(batch, 0).weight, 3);
    const Loss loss = module->training_step(unlabelled, 0);
    EXPECT_TRUE(loss.is_passed_over());
    EXPECT_EQ(loss.value.item<double>(), 0);
  }
  DataInfo info;
  info.class_weights = {1, 2, 4};
  mlp.configure_for_data(info);
  EXPECT_EQ(mlp.training_step(batch, 0).weight, 7);
}

TEST(IgnoredLabels, GiveAWindowOfBatchesTheGradientAndScoresOfOneLargeBatch) {
  const auto trained_on_batches_of = [](int64_t rows) {
    const DataLoader loader(partly_labelled({9, 4}), {.batch_size = rows});
    struct WithSgd : Mlp {
      using Mlp::Mlp;
      Optimizers configure_optimizers() override {
        return std::make_unique<SGD>(parameters(), SGDOptions{.lr = 1});
      }
    } mlp({.sizes = {4, 3}});
    fit(mlp, loader, {.max_epochs = 1, .accumulate_grad_batches = 9 / rows});
    return std::pair(mlp.parameters().front(), Trainer(quiet()).validate(mlp, loader));
  };
  const auto [weight, scores] = trained_on_batches_of(3);
  const auto [wanted_weight, wanted_scores] = trained_on_batches_of(9);
  EXPECT_TRUE(weight.allclose(wanted_weight, 1e-5, 1e-6));
  for (const char* name : {"val_loss", "val_acc"})
    EXPECT_NEAR(scores.at(name), wanted_scores.at(name), 1e-5) << name;
}

}  // namespace
}  // namespace fulmen::test
