#include <fulmen/callbacks/lora.h>
#include <fulmen/core/file_backed.h>
#include <fulmen/data/text/tokenizer_writer.h>
#include <fulmen/models/exported/exported.h>
#include <fulmen/models/exported/packing.h>

#include "support/archives.h"
#include "support/step_waits.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using Words = std::vector<std::string>;

// A config for the pairs of make_language_models.py, in a folder of its own.
struct TextJob {
  explicit TextJob(const std::string& model, const std::string& callbacks = "", int copies = 1) {
    fs::create_directory(folder / "bytes");
    detail::write_byte_vocabulary(folder / "bytes");
    std::string rows = "prompt,answer\n";
    for (int copy = 0; copy < copies; ++copy)
      rows += "Why?,Because.\nAnd what comes next?,Nothing at all.\nSo,No\n";
    folder.write("pairs.csv", rows);
    config = folder.write("run.yaml", R"(seed_everything: 1
trainer: {max_epochs: 3, log_every_n_steps: 1, devices: 1, accelerator: )" +
                                          test_accelerator() + ", callbacks: [" + callbacks + R"(]}
data:
  class_path: PromptAnswerData
  init_args: {path: pairs.csv, val: pairs.csv, allow_overlap: true, tokenizer: bytes, answer_end: "\n",
              batch_size: 3, shuffle: false}
optimizer: {class_path: SGD, init_args: {lr: 0.03}}
model: {class_path: Exported, init_args: {max_new_tokens: 12, path: )" +
                                          archive_path(model).string() + "}}\n");
  }

  Result run(const std::string& command, const Words& words = {}, const App& app = App()) const {
    Result result = run_in(folder, command, config, words, app);
    EXPECT_TRUE(succeeded(result));
    return result;
  }
  State weights(int version = 0) const {
    return read_safetensors(last_checkpoint(folder, version)).part("model");
  }

  TempDir folder;
  fs::path config;
};

constexpr const char* kAdapters =
    "{class_path: Lora, init_args: {target_modules: all-linear, r: 2}}";
constexpr const char* kFrozen = "model.layers.0.mlp.up_proj.weight";

State expected_of_transformers() {
  return read_safetensors(source_path("tests/reference/archives/language_models.safetensors"));
}

at::Tensor base_weight() {
  return Exported({archive_path("llama")}).named_parameters()[kFrozen].detach();
}

// Notes the type that the frozen weight has after each step. It thaws that in the second epoch, if
// asked.
struct WeightWatch : Callback {
  void on_train_epoch_start(Context& context) override {
    if (thaws && context.current_epoch() == 1)
      context.module().named_parameters()[kFrozen].set_requires_grad(true);
  }
  void on_train_batch_end(Context& context, const Loss& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    types.push_back(context.module().named_parameters()[kFrozen].scalar_type());
  }
  static App app(bool should_thaw) {
    thaws = should_thaw;
    types.clear();
    return App().add<WeightWatch>("WeightWatch");
  }
  inline static bool thaws;
  inline static std::vector<at::ScalarType> types;
};

TEST(LanguageModels, HaveTheLossAndTheAnswersOfTransformers) {
  for (const std::string model : {"llama", "t5"}) {
    const State expected = expected_of_transformers().part(model);
    const TextJob job(model);
    job.run("validate");
    EXPECT_NEAR(logged(job.folder, "val_loss").at(0), expected.tensor("loss").item<double>(), 1e-3)
        << model;
    job.run("predict",
            {"--output", job.folder / "out.safetensors", "--trainer.limit_predict_batches=1"});
    EXPECT_TRUE(read_safetensors(job.folder / "out.safetensors")
                    .tensor("answer")
                    .equal(expected.tensor("answer")))
        << model;
  }
}

TEST(LanguageModels, TrainAlikePackedAndPaddedInEveryPrecision) {
  for (const std::string precision : {"32-true", "bf16-mixed", "16-mixed", "bf16-true", "O2"}) {
    const TextJob job("llama", kAdapters);
    const std::string chosen = "--trainer.precision=" + precision;
    job.run("fit", {chosen});
    job.run("fit", {chosen, "--model.packing=false"});
    EXPECT_THAT(logged(job.folder, "val_loss"),
                testing::Pointwise(testing::DoubleNear(precision == "32-true" ? 1e-4 : 0.1),
                                   logged(job.folder, "val_loss", 1)))
        << precision;
  }
}

TEST(LanguageModels, HoldAFrozenWeightInBfloat16AndSaveItExactly) {
  const TextJob job("llama", std::string(kAdapters) + ", WeightWatch, EMAWeightAveraging");
  job.run("fit", {"--trainer.precision=bf16-mixed"}, WeightWatch::app(false));
  EXPECT_THAT(WeightWatch::types, ElementsAre(at::kBFloat16, at::kBFloat16, at::kBFloat16));
  EXPECT_TRUE(job.weights().tensor(kFrozen).equal(base_weight()));
  EXPECT_FALSE(base_weight().to(at::kBFloat16).to(at::kFloat).equal(base_weight()));
}

TEST(LanguageModels, MergeAndResumeASmallCheckpointFromTheExactBase) {
  const TextJob job("llama", kAdapters);
  const Words small = {"--trainer.precision=bf16-mixed", "--trainer.save_frozen_weights=false"};
  job.run("fit", small);
  job.run("fit", {small[0], small[1], "--trainer.max_epochs=2"});
  job.run("fit", {small[0], small[1], "--ckpt_path", last_checkpoint(job.folder, 1)});
  EXPECT_EQ(logged(job.folder, "val_loss", 2).back(), logged(job.folder, "val_loss").back());
  const State layer = job.weights().part("model.layers.0.mlp.up_proj");
  ASSERT_FALSE(layer.contains("weight"));
  job.run("export", {"--ckpt_path", last_checkpoint(job.folder), "--output", job.folder / "tuned"});
  const at::Tensor change = layer.tensor("lora_B.weight").mm(layer.tensor("lora_A.weight")) * 4;
  EXPECT_TRUE(read_safetensors(job.folder / "tuned/model.safetensors")
                  .tensor(kFrozen)
                  .equal(base_weight() + change));
}

TEST(LanguageModels, GoOnInFloat32WithAWeightThatThaws) {
  const TextJob job("llama", "{class_path: Freeze, init_args: {names: ['*up_proj']}}, WeightWatch");
  job.run("fit", {"--trainer.precision=bf16-mixed", "--optimizer.lr=1e-5"}, WeightWatch::app(true));
  EXPECT_THAT(WeightWatch::types, ElementsAre(at::kBFloat16, at::kFloat, at::kFloat));
  // Far less than rounding would have changed it.
  EXPECT_THAT((job.weights().tensor(kFrozen) - base_weight()).abs().max().item<double>(),
              testing::AllOf(testing::Gt(0), testing::Lt(1e-4)));
}

TEST(LanguageModels, ShowAnswersAtEachValidationWithoutChangingTheTraining) {
  const TextJob job("llama", "PrintPrediction");
  const TextJob silent("llama");
  const Words words = {"--model.temperature=1", "--data.shuffle=true", "--data.batch_size=2"};
  const std::string printed = job.run("fit", words).out;
  silent.run("fit", words);
  EXPECT_THAT(printed, HasSubstr("--- step 2 ---\nPrompt:   Why?\nExpected: Because.\nAnswer:"));
  EXPECT_THAT(printed, HasSubstr("--- step 6 ---"));
  EXPECT_EQ(logged(job.folder, "train_loss"), logged(silent.folder, "train_loss"));
}

TEST(WaitsOnDevice, AreNoneWhileRowsArePackedForAFrozenBase) {
  const TextJob job("llama", std::string(kAdapters) + ", StepWaits", 5);
  job.run("fit",
          {"--trainer.precision=bf16-mixed", "--trainer.max_epochs=1",
           "--trainer.log_every_n_steps=50"},
          App().add<StepWaits>("StepWaits"));
  EXPECT_TRUE(waits_in_each_step(0));
}

TEST(Generation, RefusesAPromptThatFillsTheModel) {
  const TextJob job("llama");
  const fs::path prompts = job.folder.write("long.csv", "prompt\n" + std::string(70, 'a') + "\n");
  EXPECT_THAT(run_in(job.folder, "predict", job.config, {"--data.predict", prompts}).err,
              HasSubstr("prompt number 1 has 70 tokens, and the model takes 64"));
}

TEST(Packing, EndsEachRowAtItsLastLabelAndScoresNoRowOnAnother) {
  const at::Tensor ids = at::arange(12).view({3, 4});
  const at::Tensor labels =
      at::tensor({0, 1, -100, -100, -100, -100, -100, -100, 8, -100, 10, -100}).view({3, 4});
  const Batch rows = detail::packed_rows(ids, labels, {}, 100);
  EXPECT_TRUE(rows["input_ids"].equal(at::tensor({8, 9, 10, 0, 1}, at::kLong).view({1, 5})));
  EXPECT_TRUE(rows["position_ids"].equal(at::tensor({0, 1, 2, 0, 1}, at::kLong).view({1, 5})));
  EXPECT_TRUE(rows["labels"].equal(at::tensor({-100, -100, 10, -100, 1}, at::kLong).view({1, 5})));
  EXPECT_THAT(detail::packed_rows(ids, labels, {}, 3)["labels"].sizes(), ElementsAre(2, 3));
  EXPECT_TRUE(detail::packed_rows(ids, ids, {}, 100).empty()) << "there is no padding";
  EXPECT_TRUE(detail::packed_rows(ids, labels, ids.ne(8).to(at::kLong), 100).empty())
      << "padded on the left";
}

TEST(FileBacked, KeepsWhatIsWrittenWhenItsPagesAreDroppedAndForItsViews) {
  const at::Tensor values = at::arange(100'000, at::kFloat);
  const at::Tensor view = values.slice(0, 5);
  const void* before = values.const_data_ptr();
  detail::spill(values);
  ASSERT_NE(values.const_data_ptr(), before);
  values.add_(1);
  detail::drop_spilled_pages({static_cast<const char*>(view.const_data_ptr()), 1});
  detail::bring_into_memory(values);
  EXPECT_TRUE(view.equal(at::arange(6, 100'001, at::kFloat)));
}

}  // namespace
}  // namespace fulmen::test
