#include <fulmen/callbacks/backbone_finetuning.h>
#include <fulmen/models/exported/exported.h>

#include "support/archives.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

TEST(Exported, GivesPythonsLossGradientsAndBuffersAtAnotherBatchSize) {
  for (const std::string name : {"classifier", "oddities"}) {
    const State expected = expected_of_archives().part(name);
    Exported module({archive_path(name)});
    at::manual_seed(1);
    const at::Tensor loss = module.training_step(archive_batch(), 0).value;
    loss.backward();
    EXPECT_TRUE(loss.allclose(expected.tensor("loss"))) << name;
    const State gradients = expected.part("gradient");
    for (const auto& [key, gradient] : gradients.tensors())
      EXPECT_TRUE(module.named_parameters()[key].grad().allclose(gradient, 1e-4, 1e-6)) << key;
    for (const auto& buffer : module.named_buffers())
      EXPECT_TRUE(buffer.value().allclose(expected.tensor("buffer." + buffer.key())))
          << buffer.key();
  }
}

TEST(Exported, KeepsWeightsTiedAndFrozenAndLeavesOutWhatPythonDoesNotSave) {
  const Exported module({archive_path("oddities")});
  const auto parameters = module.named_parameters();
  EXPECT_THAT(parameters.keys(), ElementsAre("first.weight", "first.bias", "second.weight"));
  EXPECT_TRUE(parameters["first.weight"].is_same(parameters["second.weight"]));
  EXPECT_FALSE(parameters["first.bias"].requires_grad());
  EXPECT_THAT(module.buffers(), IsEmpty());
}

TEST(Exported, RefusesClassWeightsThatItsGraphCannotApply) {
  Exported module({.path = archive_path("classifier")});
  DataInfo info;
  info.class_weights = {1, 2, 3};
  EXPECT_THAT(error_of<InputError>([&] { module.configure_for_data(info); }),
              HasSubstr("cannot apply data.class_weights"));
}

class ExportedOnDevice : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(In, ExportedOnDevice,
                         testing::Values("32-true", "64-true", "16-mixed", "bf16-mixed",
                                         "fp8-mixed", "bf16-true", "O2"));

TEST_P(ExportedOnDevice, TrainsFromFloat32sFirstLossThoughItsTypesAreBakedIn) {
  for (const std::string name : {"classifier", "oddities"}) {
    const TempDir folder;
    const fs::path config = config_for_archive(folder, archive_path(name));
    for (const std::string& precision : {std::string("32-true"), GetParam()}) {
      ASSERT_TRUE(succeeded(run_in(folder, "fit", config,
                                   {"--trainer.precision", precision, "--trainer.max_epochs=9"})));
    }
    const std::vector<double> losses = logged(folder, "val_loss", 1);
    EXPECT_LT(losses.back(), 0.9 * logged(folder, "train_loss", 1).front()) << name;
    if (name == "oddities") {
      const double first = logged(folder, "train_loss").front();
      EXPECT_NEAR(logged(folder, "train_loss", 1).front(), first, 0.05 * first);
    }
  }
}

TEST(Exported, IsNotEvaluatedInTrainModeUnlessAllowedAndThenKeepsItsStatistics) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("classifier"));
  for (const char* command : {"fit", "validate"}) {
    const Result result = run_in(folder, command, config, {"--model.allow_baked_mode=false"});
    EXPECT_EQ(result.status, 2);
    EXPECT_THAT(result.err, HasSubstr("classifier.pt2: it was exported in train mode"));
  }
  ExportedNetwork network(archive_path("classifier"));
  network.eval();
  EXPECT_THAT(error_of<InputError>([&] { network.forward(archive_batch()); }),
              HasSubstr("allow_baked_mode"));
  ASSERT_TRUE(succeeded(run_in(folder, "fit", config)));
  EXPECT_EQ(read_weights(last_checkpoint(folder)).integer("blocks.0.norm.num_batches_tracked"), 12);
}

TEST(Exported, RunsALightningModulesGraphsWithItsLogsAndGroups) {
  Exported module({archive_path("lightning")});
  const DataLoader loader(archive_batch(), {.batch_size = 5});
  Metrics metrics;
  EXPECT_EQ(stderr_of([&] { metrics = Trainer(quiet()).validate(module, loader); }), "");
  EXPECT_NEAR(metrics.at("own/val"), expected_of_archives().number("classifier.val_loss"), 1e-6);
  EXPECT_EQ(metrics.at("own/rows"), 5);

  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("lightning"));
  const std::string captured = archive_path("lightning").string() + ".yaml";
  ASSERT_TRUE(succeeded(run_in(folder, "fit", config, {"--config", captured})));
  EXPECT_EQ(logged(folder, "own/loss_step").size(), 12);
  EXPECT_EQ(logged(folder, "own/loss_epoch").size(), 3);
  const State trained = read_weights(last_checkpoint(folder));
  EXPECT_TRUE(
      trained.tensor("net.first.weight").equal(module.named_parameters()["net.first.weight"]));
  EXPECT_FALSE(
      trained.tensor("net.head.weight").equal(module.named_parameters()["net.head.weight"]));
}

TEST(Exported, LogsTorchmetricsValuesFromAnArchiveOfFormat2) {
  Exported module({archive_path("metrics")});
  const Metrics metrics =
      Trainer(quiet()).validate(module, DataLoader(archive_batch(), {.batch_size = 3}));
  const State expected = expected_of_archives().part("metrics");
  ASSERT_EQ(expected.tensors().size(), 3);
  for (const auto& [name, value] : expected.tensors())
    EXPECT_NEAR(metrics.at(name), value.item<double>(), 1e-5) << name;
}

TEST(Exported, WeighsABatchByItsLabelsAndPredictsWithoutThem) {
  Exported module({archive_path("classifier")});
  const Batch batch = archive_batch();
  const at::Tensor labels = batch["y"].index_fill(0, at::tensor({1L, 3L}), -100);
  EXPECT_EQ(module.training_step({{"x", batch["x"]}, {"y", labels}}, 0).weight, 3);
  EXPECT_EQ(module.predict_step({{"x", batch["x"]}}, 0)["logits"].sizes(), at::IntArrayRef({5, 3}));
  EXPECT_THAT(error_of<InputError>([&] { module.predict_step({{"y", labels}}, 0); }),
              HasSubstr("the batch has no 'x'"));
}

TEST(Exported, HasBatchNormsThatCallbacksCanFreeze) {
  const TempDir folder;
  ASSERT_TRUE(
      succeeded(run_in(folder, "fit", config_for_archive(folder, archive_path("classifier")),
                       {"--trainer.callbacks={class_path: BackboneFinetuning, init_args: "
                        "{backbone: blocks.0, train_bn: false}}"})));
  const State trained = read_weights(last_checkpoint(folder));
  EXPECT_FALSE(trained.tensor("blocks.0.norm.running_mean").any().item<bool>());
  EXPECT_TRUE(trained.tensor("blocks.1.norm.running_mean").any().item<bool>());
}

TEST(Exported, TakesAnArgumentUnderAnotherName) {
  Exported module({archive_path("oddities"), {{"x", "features"}}});
  const Batch batch = {{"features", archive_batch()["x"]}, {"y", archive_batch()["y"]}};
  EXPECT_TRUE(module.training_step(batch, 0).value.allclose(
      expected_of_archives().tensor("oddities.loss")));
  EXPECT_THAT(error_of([&] { module.training_step(archive_batch(), 0); }),
              HasSubstr("the batch has no 'features', only x, y"));
  EXPECT_THAT(error_of([] { Exported({archive_path("oddities"), {{"z", "x"}}}); }),
              HasSubstr("has 'z', which the graph does not take"));
}

TEST(Exported, WorksWithEveryCommand) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("classifier"));
  ASSERT_TRUE(succeeded(run_in(folder, "fit", config)));
  const std::vector<std::string> words = {"--ckpt_path", last_checkpoint(folder), "--data.test",
                                          folder / "rows.safetensors"};
  EXPECT_THAT(run_in(folder, "test", config, words).out, HasSubstr("test_loss"));
  ASSERT_TRUE(succeeded(run_in(folder, "predict", config, words)));
  EXPECT_EQ(read_safetensors(folder / "version_2/predictions.safetensors").tensor("logits").sizes(),
            at::IntArrayRef({23, 3}));
  EXPECT_TRUE(succeeded(run({"report", folder / "version_0", "--output", folder / "report.html"})));
  EXPECT_TRUE(succeeded(run_in(folder, "lr-find", config)));
  EXPECT_THAT(run_in(folder, "compare", config, {"--precisions=32-true,bf16-true"}).out,
              HasSubstr("bf16-true"));

  ASSERT_TRUE(succeeded(
      run({"export", "--ckpt_path", last_checkpoint(folder), "--output", folder / "new.pt2"})));
  const State trained = read_weights(last_checkpoint(folder));
  const State exported = detail::weights_of(ExportedNetwork(folder / "new.pt2"));
  for (const auto& [name, tensor] : trained.tensors())
    EXPECT_TRUE(exported.tensor(name).equal(tensor)) << name;
}

TEST(Exported, DropsTheLastGradientsBeforeItsForwardPassUnlessAHookCouldReadThem) {
  struct Watched : Exported {
    using Exported::Exported;
    Loss training_step(const Batch& batch, int64_t index) override {
      had_gradients.push_back(parameters().front().grad().defined());
      return Exported::training_step(batch, index);
    }
    Optimizers configure_optimizers() override { return std::make_unique<SGD>(parameters()); }

    std::vector<bool> had_gradients;
  };
  struct Reader : Callback {
    void on_before_zero_grad(Context& /*context*/) override {}
  };
  const auto seen_with = [](const std::vector<std::shared_ptr<Callback>>& callbacks) {
    Watched module({archive_path("lightning")});
    fit(module, DataLoader(archive_batch(), {.batch_size = 2, .drop_last = true}),
        {.max_epochs = 2, .accumulate_grad_batches = 2, .callbacks = callbacks});
    return module.had_gradients;
  };
  EXPECT_THAT(seen_with({}), ElementsAre(false, true, false, true));
  EXPECT_THAT(seen_with({std::make_shared<Reader>()}), ElementsAre(false, true, true, true));
}

TEST(ExportedNetwork, TrainsAsASubmoduleUnderALossOfOnesOwn) {
  struct Around : Module {
    Loss training_step(const Batch& batch, int64_t /*index*/) override {
      const at::Tensor loss = net->forward(batch)["logits"].square().mean();
      losses.push_back(loss.item<double>());
      return loss;
    }
    Optimizers configure_optimizers() override {
      return std::make_unique<SGD>(parameters(), SGDOptions{.lr = 0.1});
    }

    std::shared_ptr<ExportedNetwork> net =
        register_module("net", std::make_shared<ExportedNetwork>(archive_path("classifier")));
    std::vector<double> losses;
  } module;
  fit(module, DataLoader(archive_batch(), {.batch_size = 5}),
      {.precision = "bf16-mixed", .max_epochs = 20});
  EXPECT_TRUE(module.named_parameters().contains("net.blocks.1.linear.weight"));
  EXPECT_LT(module.losses.back(), module.losses.front() / 3);
}

}  // namespace
}  // namespace fulmen::test
