#include <fulmen/core/formats/safetensors.h>

#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

constexpr const char* kConfig = R"(seed_everything: 7
trainer:
  max_epochs: 1
  gradient_clip_val: 0.5
model:
  class_path: Mlp
  init_args:
    sizes: [49, 10]
data:
  class_path: TensorData
  init_args:
    train: data.safetensors
    batch_size: 32
    shuffle: true
optimizer:
  class_path: torch.optim.SGD
  init_args:
    lr: 0.1
    momentum: 0.5
)";

class Config : public testing::Test {
 protected:
  Config() { fs::copy(source_path("tests/reference/cases/fp32_sgd/data.safetensors"), data); }

  fs::path edited(const std::string& from = "", const std::string& to = "") const {
    std::string text = kConfig;
    return folder.write("run.yaml", text.replace(text.find(from), from.size(), to));
  }
  std::string printed(const std::vector<std::string>& more, const fs::path& config) const {
    std::vector<std::string> arguments = more;
    arguments.emplace_back("--print_config");
    const Result result = run_in(folder, "fit", config, arguments);
    EXPECT_TRUE(succeeded(result));
    return result.out;
  }
  std::string printed(const std::vector<std::string>& more = {}) const {
    return printed(more, edited());
  }
  void expect_refusal(const Result& result, const std::string& message) const {
    EXPECT_EQ(result.status, 2) << message;
    EXPECT_THAT(result.err, HasSubstr(message));
    EXPECT_FALSE(fs::exists(folder / "version_0")) << message;
  }

  TempDir folder;
  fs::path data = folder / "data.safetensors";
};

TEST_F(Config, MistakesInAFileGetItsLineAndAdviceBeforeAnyFolderIsMade) {
  const std::vector<std::array<std::string, 3>> mistakes = {
      {"clip_val", "clip_vall",
       "run.yaml:4:3: unknown option 'trainer.gradient_clip_vall'. Did you mean "
       "'gradient_clip_val'?"},
      {"trainer:", "triner:", "run.yaml:2:1: unknown option 'triner'. Did you mean 'trainer'?"},
      {"epochs: 1", "epochs: many",
       "run.yaml:3:15: option 'trainer.max_epochs' must be a whole number, not 'many'"},
      {"epochs: 1", "epochs: 1.5",
       "run.yaml:3:15: option 'trainer.max_epochs' must be a whole number"},
      {"val: 0.5", "val: -1",
       "run.yaml:4:22: option 'trainer.gradient_clip_val' must be at least 0, not '-1'"},
      {"val: 0.5", "val: 0,5",
       "run.yaml:4:22: option 'trainer.gradient_clip_val' must be a number, such as 0.5"},
      {"lr: 0.1", "lr: .nan", "run.yaml:18:9: option 'optimizer.init_args.lr' must be a number"},
      {"lr: 0.1", "lr: .inf", "must be a finite number"},
      {"max_epochs: 1", "precision: 8",
       "run.yaml:3:14: option 'trainer.precision' cannot be '8'. Choose from"},
      {"max_epochs: 1", "barebones: true",
       "run.yaml:3:14: option 'trainer.barebones' is not supported at 'true'"},
      {"max_epochs: 1", "limit_val_batches: 1.5",
       "run.yaml:3:22: option 'trainer.limit_val_batches' must be"},
      {"max_epochs: 1", "limit_train_batches: 0.01",
       "run.yaml:3:24: option 'trainer.limit_train_batches' leaves none"},
      {"max_epochs: 1", "max_time: 90",
       "run.yaml:3:13: option 'trainer.max_time' must be a duration: DD:HH:MM:SS"},
      {"max_epochs: 1", "callbacks: [EarlyStopping]",
       "run.yaml:3:15: option 'trainer.callbacks.init_args.monitor' is required"},
      {"Mlp", "Mpl", "run.yaml:6:15: unknown class 'Mpl' for 'model'. Did you mean 'Mlp'?"},
      {"[49, 10]", "[49, 0]", "run.yaml:8:17: option 'model.init_args.sizes' must be at least 1"},
      {"[49, 10]", "[49]",
       "run.yaml:8:5: option 'model.sizes' needs the input's width and the output's"},
      {"init_args:\n    sizes", "sizes",
       "run.yaml:7:3: unknown option 'model.sizes'. A class's options go under 'init_args'"},
      {"data.safetensors", "dtaa.safetensors",
       "which does not exist. Did you mean 'data.safetensors'?"},
      {"data.safetensors", "run.yaml", "run.yaml: cannot be read as safetensors"},
      {"momentum: 0.5", "nesterov: true",
       "run.yaml:19:15: option 'optimizer.nesterov' needs a momentum"},
      {"seed_everything: 7", "amp: {init_scale: 0.5}\ntrainer: {}",
       "run.yaml:3:1: 'trainer' is given twice"},
      {"seed_everything: 7", "weights_path: data.safetensors", "does not fit the model"},
      {"seed_everything: 7", "ckpt_path: none.safetensors",
       "run.yaml:1:12: option 'ckpt_path' names"},
      {"seed_everything: 7", "lr_scheduler: {class_path: LinearLR, interval: batch}",
       "Choose from: epoch, step"},
      {"[49, 10]", "[49, 10", "this is not valid YAML"},
      {"  gradient", "\tgradient", "Line 4 is indented with a tab"},
      {"trainer:", "trainer:\u00A0", "Line 2 holds a non-breaking space"},
      {"model:", "---\nmodel:", "run.yaml:6:1: a second document"},
      {"trainer:\n  max_epochs: 1\n  gradient_clip_val: 0.5", "trainer: {gradient_clip_val: 0,5}",
       "run.yaml:2:32: '0,5' reads as two entries"},
      {"  max_epochs: 1\n  gradient", " \tmax_epochs: 1\n \tgradient", "indented with a tab"},
      {"model:", "trainer:\n  max_steps: 3\nmodel:",
       "run.yaml:5:1: 'trainer' is given twice; the first is at"},
      {"[49, 10]", "&a [49, *a]",
       "run.yaml:8:20: this alias refers to a section that it is part of"},
      {kConfig, ",", "this is not valid YAML"},
      {kConfig, "", "run.yaml: the config is empty"},
      {kConfig, "# nothing\n", "run.yaml: the config is empty"}};
  for (const auto& [from, to, message] : mistakes)
    expect_refusal(run_in(folder, "fit", edited(from, to)), message);
}

TEST_F(Config, MistakesOnTheCommandLineGetAdvice) {
  expect_refusal(run({}), "a command is needed");
  expect_refusal(run({"fti"}), "unknown command 'fti'. Did you mean 'fit'?");
  expect_refusal(run({"fit", "run.yaml"}), "Pass a file as --config FILE");
  expect_refusal(run({"fit"}), "has no 'model' section");
  expect_refusal(run({"fit", "--config", folder / "none.yaml"}),
                 "none.yaml: cannot read this file");
  expect_refusal(run_in(folder, "fit", edited(), {"--trainer.max_step", "3"}),
                 "command line: unknown option 'trainer.max_step'. Did you mean 'max_steps'?");
  expect_refusal(run_in(folder, "fit", edited(), {"--trainer.max_steps"}), "needs a value");
  expect_refusal(run_in(folder, "fit", edited(), {"--print-config"}),
                 "Did you mean '--print_config'?");
  expect_refusal(run({"fit", "--config", folder.path()}), folder.path().string() + ": is a folder");
  expect_refusal(run_in(folder, "validate", edited()), "has nothing for 'val'");
}

TEST_F(Config, LaterValuesWin) {
  const fs::path second = folder.write("more/second.yaml",
                                       "trainer: {max_epochs: 5, precision: BF16}\ndata:\n  "
                                       "init_args: {val: ../data.safetensors}\n");
  EXPECT_THAT(printed({"--trainer.max_epochs", "9", "--config", second, "--model.sizes",
                       "[49, 3, 10]", "--trainer.gradient_clip_val=null"}),
              AllOf(HasSubstr("max_epochs: 5\n"), HasSubstr("precision: bf16-mixed\n"),
                    HasSubstr("sizes: [49, 3, 10]\n"), HasSubstr("gradient_clip_val: null\n"),
                    HasSubstr("batch_size: 32\n"), HasSubstr("val: " + data.string())));
}

TEST_F(Config, ANewClassKeepsTheOptionsThatItShares) {
  EXPECT_THAT(
      printed({"--optimizer", "AdamW"}),
      AllOf(HasSubstr("class_path: AdamW\n"), HasSubstr("lr: 0.1\n"), Not(HasSubstr("momentum"))));
}

TEST_F(Config, CallbacksCanBeAddedAndSetOnTheCommandLine) {
  EXPECT_THAT(
      printed({"--trainer.callbacks+=ModelCheckpoint",
               "--trainer.callbacks.filename={epoch}-{val_loss:.2f}", "--trainer.callbacks+",
               "EarlyStopping", "--trainer.callbacks.monitor", "val_acc"}),
      testing::ContainsRegex("filename: \".epoch.-.val_loss:.2f.\"\n +monitor: "
                             "null\n.*EarlyStopping\n.*monitor: val_acc\n"));
}

TEST_F(Config, OtherSpellingsMeanTheSame) {
  const std::string plain = printed();
  const std::vector<std::array<std::string, 2>> spellings = {
      {"lr: 0.1", "lr: '1e-1'"},
      {"size: 32", "size: 0_32"},
      {"shuffle: true", "shuffle: Yes"},
      {"Mlp", "MLP"},
      {"size: 32", "size: 032 # thirty-two"},
      {"[49, 10]", "[\"49\", 010]\n    activation: ReLU"},
      {"0.5\nmodel:\n  class_path: Mlp\n  init_args:\n    sizes: [49, 10]",
       "&half 0.5\nmodel: {class_path: Mlp,\n\t init_args: {sizes: [49, 10]}}\namp: "
       "{backoff_factor: *half}"},
      {"seed", "\xEF\xBB\xBF---\r\nseed"},
      {"max_epochs: 1", "<<: {max_epochs: 1, gradient_clip_val: 9}"},
      {"max_epochs: 1", "max_epochs: 1\n  max_steps:\n  precision: FP32\n  fast_dev_run: off"}};
  std::string old_mac = kConfig;
  std::ranges::replace(old_mac, '\n', '\r');
  EXPECT_EQ(printed({}, edited(kConfig, old_mac)), plain);
  for (const auto& [from, to] : spellings) EXPECT_EQ(printed({}, edited(from, to)), plain) << to;
}

TEST_F(Config, ThatARunSavesRepeatsItFromAnywhere) {
  ASSERT_TRUE(
      succeeded(run_in(folder, "fit", edited("seed_everything: 7"),
                       {"--trainer.log_every_n_steps=1", "--trainer.max_time=01:00:00:00"})));
  ASSERT_TRUE(succeeded(run({"fit", "--config", folder / "version_0/config.yaml"})));
  for (const char* file : {"config.yaml", "metrics.csv"}) {
    EXPECT_EQ(read_text(folder / "version_1" / file), read_text(folder / "version_0" / file));
  }
  ASSERT_TRUE(succeeded(
      run({"fit", "--config", folder / "version_0/config.yaml", "--seed_everything", "true"})));
  EXPECT_NE(read_text(folder / "version_2/metrics.csv"),
            read_text(folder / "version_0/metrics.csv"));
}

TEST_F(Config, AFusedOptimizerClipsLikeAnyOtherInEveryPrecision) {
  for (const std::string& precision : precisions()) {
    const auto losses = [&](const char* fused, const char* clip) {
      const TempDir runs;
      EXPECT_TRUE(succeeded(
          run_in(runs, "fit", edited(),
                 {"--optimizer=AdamW", "--optimizer.fused", fused, "--trainer.precision", precision,
                  "--trainer.gradient_clip_val", clip, "--trainer.log_every_n_steps=1"})));
      return column_of(rows_with(runs / "version_0/metrics.csv", "train_loss"), "train_loss");
    };
    EXPECT_EQ(losses("true", "0.1"), losses("false", "0.1")) << precision;
    EXPECT_NE(losses("true", "0.1"), losses("true", "0")) << precision;
  }
}

TEST_F(Config, APluginTakesThePlaceOfThePrecision) {
  ASSERT_TRUE(succeeded(run_in(folder, "fit", edited(),
                               {"--trainer.plugins=NativeAmp", "--trainer.plugins.init_scale=64",
                                "--trainer.log_every_n_steps=1"})));
  EXPECT_EQ(rows_with(folder / "version_0/metrics.csv", "loss_scale").front().at("loss_scale"), 64);
}

TEST_F(Config, EvaluationCommandsUseTheCheckpoint) {
  const std::vector<std::string> splits = {"--data.val", data, "--data.test", data,
                                           "--ckpt_path=last"};
  for (const char* command : {"fit", "validate", "test", "predict"}) {
    ASSERT_TRUE(succeeded(run_in(folder, command, edited(), splits)));
  }
  const double loss = rows_with(folder / "version_0/metrics.csv", "val_loss").back().at("val_loss");
  EXPECT_EQ(rows_with(folder / "version_1/metrics.csv", "val_loss").at(0).at("val_loss"), loss);
  const Row tested = rows_with(folder / "version_2/metrics.csv", "test_loss").at(0);
  EXPECT_EQ(tested.at("test_loss"), loss);
  const at::Tensor guesses =
      read_safetensors(folder / "version_3/predictions.safetensors").tensor("output").argmax(1);
  EXPECT_NEAR(guesses.eq(read_safetensors(data).tensor("y")).to(at::kDouble).mean().item<double>(),
              tested.at("test_acc"), 1e-12);
}

TEST_F(Config, InAnyEncodingMeansTheSame) {
  const std::string text = std::string(kConfig) + "# Comment\n";
  std::string windows;
  for (const char letter : text) windows += letter == '\n' ? "\r\n" : std::string(1, letter);
  std::string little;
  std::string big;
  for (const char letter : windows) {
    little += {letter, 0};
    big += {0, letter};
  }
  const std::string plain = printed();
  for (const std::string& bytes : {windows, "\xFF\xFE" + little, "\xFE\xFF" + big, little, big}) {
    EXPECT_EQ(printed({}, folder.write("run.yaml", bytes)), plain);
  }
  expect_refusal(run_in(folder, "fit", folder.write("run.yaml", "\xFF\xFE" + little + "x")),
                 "run.yaml: starts as UTF-16LE, but is cut");
}

TEST_F(Config, FindsPathsWithSpacesOtherLettersAndATilde) {
  const fs::path moved = folder.write("mes donn\u00E9es/\u6570 1.safetensors", read_text(data));
  const std::string home = std::getenv("HOME") != nullptr ? std::getenv("HOME") : "";
  setenv("HOME", folder.path().c_str(), 1);
  for (const std::string start : {"", "~/"}) {
    const fs::path config =
        edited("data.safetensors", start + moved.lexically_relative(folder.path()).string());
    EXPECT_THAT(printed({}, config), HasSubstr(moved.string()));
    EXPECT_TRUE(succeeded(run_in(folder, "fit", config)));
  }
  setenv("HOME", home.c_str(), 1);
}

TEST_F(Config, AFailureShowsNoStackTraceUnlessAsked) {
  struct Failing : Probe {
    Loss training_step(const Batch& batch, int64_t /*index*/) override {
      return batch["x"].mm(w.view({1, 1}));
    }
  };
  const App app = App().add<Failing>("Failing");
  const Result plain = run_in(folder, "fit", edited(), {"--model=Failing"}, app);
  EXPECT_EQ(plain.status, 1);
  EXPECT_THAT(plain.err,
              AllOf(HasSubstr("cannot be multiplied"), HasSubstr("on data from " + data.string()),
                    Not(HasSubstr("frame #"))));
  EXPECT_THAT(run_in(folder, "fit", edited(), {"--model=Failing", "--traceback"}, app).err,
              HasSubstr("frame #"));
}

TEST(Help, DescribesEveryClassThatItLists) {
  for (const std::string& name : registered_classes())
    EXPECT_THAT(run({"--help", name}).out, testing::StartsWith(name + ", for "));
  EXPECT_GT(registered_classes().size(), 25);
  EXPECT_THAT(run({"fit", "--model.help", "Gpt"}).out,
              HasSubstr("max_new_tokens (integer, at least 1, default 400)"));
  EXPECT_THAT(run({"--help", "trainer"}).out,
              HasSubstr("gradient_clip_algorithm (norm | value, default norm)"));
  EXPECT_THAT(run({"--help", "Adamm"}).err, HasSubstr("Did you mean"));
}

TEST(ShippedConfigs, Run) {
  for (const auto& entry : fs::directory_iterator(source_path("configs"))) {
    // What these read is not in the checkout. The tests in models/ and of the manual run them.
    const std::string name = entry.path().filename();
    if (entry.path().extension() != ".yaml" || name == "resnet.yaml" ||
        name == "finetune_gpt2.yaml" || read_text(entry).find("../inputs/") != std::string::npos)
      continue;
    const TempDir folder;
    EXPECT_TRUE(succeeded(run_in(folder, "fit", entry.path(),
                                 {"--trainer.fast_dev_run=true", "--trainer.callbacks=[]"})))
        << entry.path();
  }
}

}  // namespace
}  // namespace fulmen::test
