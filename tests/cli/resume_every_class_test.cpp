#include <csignal>

#include "support/data_files.h"
#include "support/program.h"
#include "support/step_waits.h"
#include "support/tokenizers.h"
#include "support/training.h"

#ifdef FULMEN_IMAGES
#include "support/pictures.h"
#endif

namespace fulmen::test {
namespace {

using Words = std::vector<std::string>;

// 18 steps in 3 epochs, of which the first few are skipped. A window is 2 batches of an epoch's 11,
// and validation falls inside windows too.
constexpr const char* kResumedConfig = R"(seed_everything: 5
trainer:
  precision: 16-mixed
  max_epochs: 3
  limit_train_batches: 11
  limit_val_batches: 2
  val_check_interval: 5
  accumulate_grad_batches: 2
  gradient_clip_val: 0.5
  log_every_n_steps: 1
  callbacks: [Breaker]
amp: {init_scale: 1.0e+6, growth_interval: 3}
model: {class_path: Mlp, init_args: {sizes: [4, 8, 3]}}
data:
  class_path: TensorData
  init_args: {train: rows.safetensors, val: rows.safetensors, batch_size: 3, shuffle: true}
optimizer: {class_path: AdamW, init_args: {lr: 0.02}}
)";

Words callback(const std::string& name, const std::string& arguments = "") {
  return {"--trainer.callbacks+={class_path: " + name + ", init_args: {" + arguments + "}}"};
}

Words schedule(const std::string& name, const std::string& arguments,
               const std::string& interval = "step") {
  return {"--lr_scheduler={class_path: " + name + ", interval: " + interval + ", init_args: {" +
          arguments + "}}"};
}

Words plugin(const std::string& name, const std::string& arguments) {
  return {"--trainer.precision=null", "--amp={init_scale: null, growth_interval: null}",
          "--trainer.plugins={class_path: " + name + ", init_args: {" + arguments + "}}"};
}

Words on_text(Words words) {
  words.insert(words.end(),
               {"--data=TextData", "--data.path", source_path("LICENSE"), "--data.block_size=8",
                "--model.max_new_tokens=3", "--model.dropout=0.2"});
  return words;
}

// What it takes to put each class to work in that config, with options under which its state
// counts.
const std::map<std::string, Words>& words_for_each_class() {
  static const Words kGpt = on_text({"--model=Gpt", "--model.n_layer=1", "--model.n_embd=8"});
  static const Words kImages = {"--model=ResNet",        "--model.width=2", "--model.depth=8",
                                "--model.in_channels=1", "--data=IdxData",  "--data.path={folder}",
                                "--data.crop_padding=1"};
  static const Words kExported = {"--model=Exported", "--model.allow_baked_mode=true",
                                  "--model.path",
                                  source_path("tests/reference/archives/classifier.pt2")};
  const auto with = [](Words words, const std::string& more) {
    words.push_back(more);
    return words;
  };
  static const std::map<std::string, Words> kWords = {
      {"Mlp", {}},
      {"Gpt", kGpt},
      {"Lstm", on_text({"--model=Lstm", "--model.hidden_size=8", "--model.num_layers=2"})},
      {"ResNet", kImages},
      {"Exported", with(kExported, "--trainer.precision=O2")},
      {"Freeze",
       with(callback("Freeze", "names: layers.0"), "--trainer.save_frozen_weights=false")},
      {"Lora", with(with(kExported, "--trainer.save_frozen_weights=false"),
                    callback("Lora", "target_modules: linear, lora_dropout: 0.2").front())},
      {"Recompute", with(kGpt, callback("Recompute", "modules: h.*").front())},
      {"IdxData", with(kImages, "--trainer.precision=O2")},
      {"TensorData", {"--data.drop_last=true", "--data.batch_size=4"}},
      {"TextData", with(kGpt, "--trainer.precision=bf16-mixed")},
      {"TableData",
       {"--data=TableData", "--data.path={folder}/rows.jsonl", "--data.target=label",
        "--data.drop=[text]", "--data.class_weights=balanced", "--model=Mlp", "--model.sizes=null",
        "--model.train_metrics=[f1, auroc]", "--data.val=null"}},
      {"TextClassificationData",
       {"--data=TextClassificationData", "--data.path={folder}/rows.jsonl", "--data.val=null",
        "--data.tokenizer={folder}", "--model=BagOfTokens"}},
      {"ChatData",
       {"--data=ChatData", "--data.path={folder}/rows.jsonl", "--data.val=null",
        "--data.tokenizer={folder}", "--data.prompt=text", "--data.answer=label", "--model=Gpt",
        "--model.n_layer=1", "--model.n_embd=8", "--model.vocab_size=257"}},
      {"PromptAnswerData",
       {"--data=PromptAnswerData", "--data.path={folder}/rows.jsonl", "--data.val=null",
        "--data.tokenizer={folder}", "--data.prompt=text", "--data.answer=label", "--model=Gpt",
        "--model.n_layer=1", "--model.n_embd=8", "--model.vocab_size=257"}},
      {"ImageFolderData",
       {"--data=ImageFolderData", "--data.train={folder}/pictures", "--data.val=null",
        "--data.val_fraction=0.2", "--data.size=4", "--data.num_workers=3", "--model.sizes=null"}},
      {"PredictionWriter", callback("PredictionWriter")},
      {"SGD", {"--optimizer=SGD", "--optimizer.momentum=0.9", "--optimizer.dampening=0.3"}},
      {"Adam", {"--optimizer=Adam", "--optimizer.amsgrad=true", "--trainer.precision=O2"}},
      {"AdamW", {"--trainer.precision=64-true"}},
      {"RMSprop", {"--optimizer=RMSprop", "--optimizer.momentum=0.5", "--optimizer.centered=true"}},
      {"Adagrad",
       {"--optimizer=Adagrad", "--optimizer.lr_decay=0.1",
        "--optimizer.groups=[{parameters: '*.bias', eps: 0.1}, {}]"}},
      {"AdamW8bit", {"--optimizer=AdamW8bit", "--trainer.precision=bf16-true"}},
      {"Muon", {"--optimizer=Muon", "--trainer.precision=O2"}},
      {"Float8Precision", plugin("Float8Precision", "fp8_exclude: [layers.1]")},
      {"StepLR", schedule("StepLR", "step_size: 1", "epoch")},
      {"MultiStepLR", schedule("MultiStepLR", "milestones: [3, 9]")},
      {"ExponentialLR", schedule("ExponentialLR", "gamma: 0.8", "epoch")},
      {"LinearLR", schedule("LinearLR", "total_iters: 12")},
      {"ConstantLR", schedule("ConstantLR", "total_iters: 9")},
      {"PolynomialLR", schedule("PolynomialLR", "total_iters: 20")},
      {"CosineAnnealingLR", schedule("CosineAnnealingLR", "T_max: 20")},
      {"CosineAnnealingWarmRestarts", schedule("CosineAnnealingWarmRestarts", "T_0: 2, T_mult: 2")},
      {"OneCycleLR", schedule("OneCycleLR", "max_lr: 0.1, total_steps: 18")},
      {"CyclicLR", schedule("CyclicLR", "base_lr: 0.01, max_lr: 0.1, step_size_up: 4")},
      {"TableLR", {"--lr_scheduler=TableLR", "--lr_scheduler.path={folder}/rates.safetensors"}},
      {"WarmupCosineLR", schedule("WarmupCosineLR", "warmup_steps: 2, total_steps: 18")},
      {"ReduceLROnPlateau",
       schedule("ReduceLROnPlateau",
                "monitor: val_loss, mode: max, patience: 1, cooldown: 1, factor: 0.5")},
      {"ModelCheckpoint", callback("ModelCheckpoint", "monitor: val_loss, save_top_k: 2")},
      {"EarlyStopping",
       callback("EarlyStopping",
                "monitor: val_loss, min_delta: 9, patience: 1, check_on_train_epoch_end: true")},
      {"LearningRateMonitor", callback("LearningRateMonitor", "log_momentum: true")},
      {"GradientMonitor", callback("GradientMonitor")},
      {"ThroughputMonitor", callback("ThroughputMonitor")},
      {"DeviceStatsMonitor", callback("DeviceStatsMonitor")},
      {"EMAWeightAveraging",
       with(callback("EMAWeightAveraging",
                     "decay: 0.7, update_every_n_steps: 2, update_starting_at_epoch: 1"),
            "--trainer.precision=O2")},
      {"StochasticWeightAveraging",
       with(kImages, callback("StochasticWeightAveraging",
                              "swa_lrs: 0.05, swa_epoch_start: 1, annealing_epochs: 3")
                         .front())},
      {"GradientAccumulationScheduler",
       with(callback("GradientAccumulationScheduler", "scheduling: {0: 3, 1: 2, 2: 1}"),
            "--trainer.accumulate_grad_batches=1")},
      {"BackboneFinetuning",
       callback("BackboneFinetuning", "backbone: layers.0, unfreeze_backbone_at_epoch: 1")},
      {"SpikeDetection", callback("SpikeDetection", "window: 30")},
      {"Timer", callback("Timer", "duration: {hours: 9}")},
      {"LambdaCallback", callback("LambdaCallback")},
      {"UnitwiseClip", callback("UnitwiseClip")},
      {"AutoClip", callback("AutoClip")},
      {"ZClip", callback("ZClip", "warmup_steps: 2, z_thresh: 0.1")},
      {"PrintPrediction", with(kGpt, callback("PrintPrediction").front())},
      {"ModelSummary", callback("ModelSummary")},
      {"RichModelSummary", callback("RichModelSummary")},
      {"ProgressBar", callback("ProgressBar")},
      {"TQDMProgressBar", callback("TQDMProgressBar")},
      {"RichProgressBar", callback("RichProgressBar")},
      {"CSVLogger", {"--trainer.logger=CSVLogger"}},
      {"TensorBoardLogger", {"--trainer.logger=TensorBoardLogger"}},
      {"NativeAmp", plugin("NativeAmp", "init_scale: 1.0e+6, hysteresis: 2, growth_interval: 4")},
      {"HalfPrecision", plugin("HalfPrecision", "dtype: bfloat16, stochastic_rounding: true")},
      {"FullPrecision", plugin("FullPrecision", "")}};
  return kWords;
}

// Raises a signal, or saves as a periodic checkpoint would, after a given batch of epoch 1.
struct Breaker : Callback {
  inline static int64_t signal_after = -1;
  inline static fs::path folder;

  Role role() const override { return Role::checkpoint; }
  void on_train_batch_end(Context& context, const Loss& /*loss*/, const Batch& /*batch*/,
                          int64_t index) override {
    if (context.current_epoch() != 1) return;
    if (index == signal_after) std::raise(SIGTERM);
    if (!folder.empty())
      context.save_checkpoint(folder / std::to_string(index), /*weights_only=*/false);
  }
};

struct BagOfTokens : Module {
  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    const at::Tensor scores = at::embedding(table, batch["input_ids"]);
    return at::cross_entropy_loss(scores.mean(1), batch["labels"]);
  }
  at::Tensor table = register_parameter("table", at::randn({257, 3}));
};

class EveryClass : public testing::TestWithParam<std::string> {
 protected:
  EveryClass() {
    seed_everything(0);
    write_tensors(inputs / "rows.safetensors",
                  {{"x", at::randn({47, 4})}, {"y", at::randint(3, {47})}});
    write_tensors(inputs / "rates.safetensors", {{"factors", at::rand({40})}});
    inputs.write("train-images-idx3-ubyte", idx_bytes(at::randint(256, {47, 6, 6}, at::kByte)));
    inputs.write("train-labels-idx1-ubyte", idx_bytes(at::randint(3, {47}, at::kByte)));
    std::string lines;
    for (int row = 0; row < 47; ++row) {
      const nlohmann::json cells = {{"size", row % 7},
                                    {"text", std::string(1 + row % 5, 'a')},
                                    {"label", std::array{"a", "bb", "ccc"}.at(row * row % 5 % 3)}};
      lines += cells.dump() + "\n";
    }
    inputs.write("rows.jsonl", lines);
    write_tokenizer(inputs, {});
    inputs.write("chat_template.jinja",
                 "{% for turn in messages %}{{ turn.content + eos_token }}{% endfor %}");
  }

  void SetUp() override {
    if (GetParam() != "ImageFolderData") return;
#ifdef FULMEN_IMAGES
    write_pictures(inputs / "pictures/a", 23, 0);
    write_pictures(inputs / "pictures/b", 24, 50);
#else
    GTEST_SKIP() << "This build reads no pictures.";
#endif
  }

  Result fit_in(const TempDir& root, const Words& more) const {
    Words words = words_for_each_class().at(GetParam());
    for (std::string& word : words) {
      if (const size_t place = word.find("{folder}"); place != std::string::npos)
        word.replace(place, std::strlen("{folder}"), inputs.path());
    }
    words.insert(words.end(), always.begin(), always.end());
    words.insert(words.end(), more.begin(), more.end());
    return run_in(
        root, "fit", config, words,
        App().add<Breaker>("Breaker").add<BagOfTokens>("BagOfTokens").add<StepWaits>("StepWaits"));
  }

  void expect_same_end(const TempDir& root, int version, const std::string& way) const {
    EXPECT_THAT(
        differences(read_safetensors(last_of(unbroken)), read_safetensors(last_of(root, version))),
        IsEmpty())
        << way;
    const auto rows =
        rows_with(root / ("version_" + std::to_string(version)) / "metrics.csv", "step_skipped");
    const auto all = rows_with(unbroken / "version_0/metrics.csv", "step_skipped");
    ASSERT_LT(rows.size(), all.size()) << way;
    // Only where it is finite, since a NaN equals nothing.
    for (size_t back = 1; back <= rows.size(); ++back) {
      if (all[all.size() - back].at("step_skipped") == 1) continue;
      EXPECT_EQ(rows[rows.size() - back], all[all.size() - back]) << way;
    }
  }

  Words always;
  TempDir inputs;
  TempDir unbroken;
  fs::path config = inputs.write("run.yaml", kResumedConfig);
};

Words classes_in_the_test() {
  Words names;
  for (const auto& [name, words] : words_for_each_class()) names.push_back(name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(Registered, EveryClass, testing::ValuesIn(classes_in_the_test()),
                         [](const auto& test) { return test.param; });

TEST(EveryRegisteredClass, IsInTheResumeTest) {
  EXPECT_THAT(classes_in_the_test(), testing::UnorderedElementsAreArray(registered_classes()));
}

TEST_P(EveryClass, ResumesBitForBitHoweverItStopped) {
  const TempDir periodic;
  Breaker::folder = periodic.path();
  const Result whole = fit_in(unbroken, {});
  Breaker::folder.clear();
  ASSERT_TRUE(succeeded(whole));
  ASSERT_THAT(read_text(unbroken / "version_0/config.yaml"),
              HasSubstr("class_path: " + GetParam() + "\n"));

  for (const char* batch : {"2", "4", "10"}) {
    const TempDir root;
    ASSERT_TRUE(succeeded(fit_in(root, {"--ckpt_path", periodic / batch})));
    expect_same_end(root, 0, std::string("a save after batch ") + batch);
  }

  const TempDir limited;
  for (const char* steps : {"4", "6", "8", "-1"}) {
    const Result part = fit_in(limited, {"--ckpt_path=last", "--trainer.max_steps", steps});
    ASSERT_TRUE(has_made_no_step(part) || succeeded(part)) << part.err;
  }
  expect_same_end(limited, 3, "max_steps");

  const TempDir signalled;
  Breaker::signal_after = 2;
  const Result stopped = fit_in(signalled, {});
  Breaker::signal_after = -1;
  ASSERT_EQ(stopped.status, 143) << stopped.err;
  ASSERT_TRUE(succeeded(fit_in(signalled, {"--ckpt_path=last"})));
  expect_same_end(signalled, 1, "a signal");
}

TEST_P(EveryClass, NeverWaitsInAStepOnDevice) {
  ASSERT_TRUE(
      succeeded(fit_in(unbroken, {"--trainer.devices=1", "--trainer.callbacks+=StepWaits"})));
  EXPECT_TRUE(waits_in_each_step(0));
}

TEST_P(EveryClass, ResumesBitForBitOnDeviceIfDeterministic) {
  always = {"--trainer.devices=1", "--trainer.deterministic=true"};
  // cuDNN keeps the random state of the dropout between layers to itself.
  if (GetParam() == "Lstm") always.emplace_back("--model.num_layers=1");
  const TempDir periodic;
  Breaker::folder = periodic.path();
  const Result whole = fit_in(unbroken, {});
  Breaker::folder.clear();
  ASSERT_TRUE(succeeded(whole));
  const TempDir root;
  ASSERT_TRUE(succeeded(fit_in(root, {"--ckpt_path", periodic / "4"})));
  expect_same_end(root, 0, "a save after batch 4");
}

}  // namespace
}  // namespace fulmen::test
