#include <fulmen/callbacks/freeze.h>
#include <fulmen/callbacks/lora.h>
#include <fulmen/models/mlp.h>
#include <torch/nn/modules/linear.h>

#include "support/archives.h"
#include "support/data_files.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

constexpr const char* kLoraOnBlocks =
    "--trainer.callbacks={class_path: Lora, init_args: {target_modules: linear, r: 2, "
    "modules_to_save: head}}";

std::vector<std::string> changed_parameters(const State& weights, const std::string& archive) {
  std::vector<std::string> names;
  for (const auto& item : ExportedNetwork(archive_path(archive)).named_parameters()) {
    if (!weights.tensor(item.key()).equal(item.value())) names.push_back(item.key());
  }
  return names;
}

TEST(Freeze, LeavesTheNamedParametersAsTheyAre) {
  const TempDir folder;
  const Result result =
      run_in(folder, "fit", config_for_archive(folder, archive_path("classifier")),
             {"--trainer.callbacks={class_path: Freeze, init_args: {names: [blocks, (*.weight), "
              "(absent)], except: '*.1.norm.bias'}}"});
  ASSERT_TRUE(succeeded(result));
  EXPECT_THAT(changed_parameters(read_weights(last_checkpoint(folder)), "classifier"),
              ElementsAre("first.bias", "blocks.1.norm.bias", "head.bias"));
}

TEST(Lora, AddsTheScaledProductOfItsAdaptersToACppModelsLayer) {
  seed_everything(1);
  Mlp module({.sizes = {4, 8, 3}});
  const at::Tensor base = module.named_parameters()["layers.0.weight"].detach().clone();
  const DataLoader loader(archive_batch(), {.batch_size = 5});
  const auto lora = made<Lora>({.target_modules = {"layers.0"}, .r = 2, .lora_alpha = 600});
  Trainer trainer(quiet({.max_epochs = 9, .callbacks = {lora}}));
  const double before = Trainer(quiet()).validate(module, loader).at("val_loss");
  trainer.fit(module, loader);
  const double adapted = trainer.validate(module, loader).at("val_loss");
  EXPECT_LT(adapted, 0.9 * before);
  auto weights = module.named_parameters();
  EXPECT_TRUE(weights["layers.0.weight"].equal(base));

  const at::Tensor merged =
      base + 300 * weights["layers.0.lora_B.weight"].mm(weights["layers.0.lora_A.weight"]);
  lora->merge();
  EXPECT_TRUE(weights["layers.0.weight"].allclose(merged));
  EXPECT_NEAR(Trainer(quiet()).validate(module, loader).at("val_loss"), adapted, 1e-5);
}

TEST(Lora, RefusesLayersThatItCannotAdapt) {
  const TempDir folder;
  const auto refusal = [&](const std::string& archive, const std::string& target) {
    return run_in(folder, "fit", config_for_archive(folder, archive_path(archive)),
                  {"--trainer.callbacks={class_path: Lora, init_args: {target_modules: " + target +
                   "}}"})
        .err;
  };
  EXPECT_THAT(refusal("oddities", "second"), HasSubstr("whose weight is tied"));
  EXPECT_THAT(refusal("classifier", "norm"), HasSubstr("matches no linear layer"));
}

TEST(Lora, TrainsTheHeadThatItsTaskTypeImplies) {
  Probe probe;
  const auto body = probe.register_module("body", torch::nn::Linear(1, 1));
  const auto head = probe.register_module("classifier", torch::nn::Linear(1, 1));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return head->forward(body->forward(batch["g"].view({1, 1}))).sum();
  };
  const auto fit_for = [&](const char* task) {
    fit(probe, gradients_of({1}),
        {.callbacks = {made<Lora>({.target_modules = {"body"}, .task_type = task})}});
  };
  const double before = head->bias.item<double>();
  fit_for("SEQ_CLS");
  EXPECT_NEAR(head->bias.item<double>(), before - 1, 1e-6);
  EXPECT_THAT(error_of([&] { fit_for("QUESTION_ANS"); }), HasSubstr("modules_to_save"));
}

TEST(Lora, RefusesALayerThatTheStepNeverUses) {
  Probe probe;
  probe.register_module("idle", torch::nn::Linear(1, 1));
  probe.step = [](const Batch& /*batch*/, int64_t /*index*/) {
    return at::ones({}).requires_grad_();
  };
  EXPECT_THAT(
      error_of([&] {
        fit(probe, gradients_of({1}), {.callbacks = {made<Lora>({.target_modules = {"idle"}})}});
      }),
      HasSubstr("'idle' in Lora.target_modules matches nothing that the training step uses"));
}

class WithoutFrozenWeights : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(In, WithoutFrozenWeights, testing::Values("32-true", "O2", "bf16-true"));

TEST_P(WithoutFrozenWeights, ACheckpointResumesAndExportsAsAWholeOneDoes) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("classifier"));
  const auto fit_with = [&](std::vector<std::string> words) {
    words.insert(words.end(), {kLoraOnBlocks, "--trainer.precision", GetParam()});
    return succeeded(run_in(folder, "fit", config, words));
  };
  ASSERT_TRUE(fit_with({}));
  ASSERT_TRUE(fit_with({"--trainer.save_frozen_weights=false", "--trainer.max_epochs=1"}));
  ASSERT_TRUE(
      fit_with({"--trainer.save_frozen_weights=false", "--ckpt_path", last_checkpoint(folder, 1)}));
  const State small = read_safetensors(last_checkpoint(folder, 2));
  EXPECT_FALSE(small.contains("model.first.weight"));

  EXPECT_EQ(logged(folder, "val_loss", 2).back(), logged(folder, "val_loss").back());

  const auto merged = [&](int version) {
    const fs::path output = folder / (std::to_string(version) + ".safetensors");
    EXPECT_TRUE(succeeded(
        run({"export", "--ckpt_path", last_checkpoint(folder, version), "--output", output})));
    return read_safetensors(output);
  };
  const State whole = merged(0);
  const State completed = merged(2);
  EXPECT_THAT(
      changed_parameters(completed, "classifier"),
      ElementsAre("blocks.0.linear.weight", "blocks.1.linear.weight", "head.weight", "head.bias"));
  for (const auto& [name, tensor] : whole.tensors())
    EXPECT_TRUE(completed.tensor(name).to(at::kFloat).allclose(tensor.to(at::kFloat), 1e-2, 4e-3))
        << name;
}

TEST_P(WithoutFrozenWeights, AnAverageLeavesThemOutTooAndResumes) {
  for (const char* average : {"{class_path: EMAWeightAveraging, init_args: {decay: 0.5}}",
                              "{class_path: StochasticWeightAveraging, init_args: {swa_lrs: 0.01, "
                              "swa_epoch_start: 1}}"}) {
    const TempDir folder;
    const fs::path config = config_for_archive(folder, archive_path("classifier"));
    const auto fit_with = [&](std::vector<std::string> words) {
      words.insert(words.end(),
                   {kLoraOnBlocks, "--trainer.callbacks+", average, "--trainer.precision",
                    GetParam(), "--trainer.save_frozen_weights=false"});
      return succeeded(run_in(folder, "fit", config, words));
    };
    ASSERT_TRUE(fit_with({}));
    ASSERT_TRUE(fit_with({"--trainer.max_steps=6"}));
    ASSERT_TRUE(fit_with({"--ckpt_path", last_checkpoint(folder, 1)}));
    const State whole = read_safetensors(last_checkpoint(folder));
    for (const auto& [name, tensor] : whole.tensors())
      EXPECT_FALSE(name.ends_with("first.weight")) << name;
    const State resumed = read_safetensors(last_checkpoint(folder, 2));
    for (const char* part : {"model", "callbacks"})
      EXPECT_THAT(differences(whole.part(part), resumed.part(part)), IsEmpty()) << average;
  }
}

TEST(FrozenWeights, AMissingOrDifferentBaseIsRefused) {
  const TempDir folder;
  fs::copy(mlp_config().parent_path() / "init.safetensors", folder / "base.safetensors");
  ASSERT_TRUE(succeeded(
      run_in(folder, "fit", mlp_config(),
             {"--trainer.callbacks={class_path: Freeze, init_args: {names: layers.0}}",
              "--trainer.save_frozen_weights=false", "--weights_path", folder / "base.safetensors",
              "--data.val", mlp_config().parent_path() / "data.safetensors"})));
  const std::vector<std::string> words = {"validate", "--ckpt_path", last_checkpoint(folder)};
  EXPECT_TRUE(succeeded(run(words)));

  State base = read_safetensors(folder / "base.safetensors");
  base.tensor("layers.0.bias")[3] += 1e-6;
  write_safetensors(folder / "base.safetensors", base);
  EXPECT_THAT(run(words).err, HasSubstr("has other values, such as 'layers.0.bias'"));
  fs::remove(folder / "base.safetensors");
  const Result result = run(words);
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("base.safetensors"));
}

}  // namespace
}  // namespace fulmen::test
