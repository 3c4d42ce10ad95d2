// The habits of LightningCLI's users work.
#include "support/program.h"

namespace fulmen::test {
namespace {

class LightningConfig : public testing::Test {
 protected:
  Result printed(const std::string& yaml, std::vector<std::string> words = {"fit"}) const {
    words.insert(words.begin(), {"--config", folder.write("run.yaml", yaml), "--print_config"});
    return run(words);
  }
  std::string in_folder(const std::string& name) const { return folder / name; }

  TempDir folder;
};

TEST_F(LightningConfig, ResolvesReferencesAndEnvironmentVariables) {
  setenv("FULMEN_TEST_EPOCHS", "7", 1);
  const Result result = printed(R"(
trainer:
  default_root_dir: ${oc.env:FULMEN_TEST_UNSET,${oc.env:FULMEN_TEST_UNSET, 'runs'}}
  max_epochs: ${oc.env:FULMEN_TEST_EPOCHS}
  min_epochs: ${oc.env:FULMEN_TEST_UNSET,null}
  max_steps: ${.max_epochs}
  logger:
    class_path: CSVLogger
    init_args:
      save_dir: ${trainer.default_root_dir}/logs
      name: w${model.sizes[1]}_${lr_scheduler.class_path}
model: { class_path: Mlp, init_args: { sizes: [2, 5, 3] } }
lr_scheduler: { class_path: MultiStepLR, init_args: { milestones: "${model.init_args.sizes}" } }
)");
  EXPECT_THAT(result.out,
              AllOf(HasSubstr("max_epochs: 7"), HasSubstr("min_epochs: null"),
                    HasSubstr("max_steps: 7"), HasSubstr("save_dir: " + in_folder("runs/logs")),
                    HasSubstr("name: w5_MultiStepLR"), HasSubstr("milestones: [2, 5, 3]")))
      << result.err;
}

TEST_F(LightningConfig, ResolvesAReferenceToTheLatestValueFromItsOwnFolder) {
  const Result result = printed(
      "trainer: {default_root_dir: a, logger: {class_path: CSVLogger, init_args: {save_dir: "
      "'${trainer.default_root_dir}/logs'}}}",
      {"fit", "--trainer.default_root_dir=b"});
  EXPECT_THAT(result.out, HasSubstr("save_dir: " + (fs::current_path() / "b/logs").string()));
}

TEST_F(LightningConfig, RefusesAReferenceThatLeadsNowhere) {
  std::string doubling = "trainer:\n  a0: x\n";
  for (int level = 1; level < 30; ++level) {
    const std::string last = "${.a" + std::to_string(level - 1) + "}";
    doubling += "  a" + std::to_string(level) + ": " + last + last + "\n";
  }
  const std::vector<std::array<std::string, 2>> cases = {
      {"trainer:\n  default_root_dir: ${paths.out}/x",
       "run.yaml:2:21: option 'trainer.default_root_dir' holds ${paths.out}"},
      {"trainer:\n  max_epochs: ${oc.env:FULMEN_TEST_UNSET}", "needs the environment variable"},
      {"trainer:\n  max_epochs: ${.max_steps}\n  max_steps: ${.max_epochs}", "refers to itself"},
      {"trainer:\n  max_epochs: ${trainer}", "refers to itself"},
      {doubling, "too large"}};
  for (const auto& [yaml, message] : cases) {
    const Result result = printed(yaml);
    EXPECT_EQ(result.status, 2) << yaml;
    EXPECT_THAT(result.err, HasSubstr(message)) << yaml;
  }
}

TEST_F(LightningConfig, KeepsTextThatOnlyLooksLikeAReference) {
  const Result result = printed(
      R"(data: {class_path: TextData, init_args: {prompts: ['echo ${HOME}', '\${data} ${', 'a\\\${']}})");
  EXPECT_THAT(result.err, HasSubstr("It is kept as text"));
  EXPECT_THAT(result.out, HasSubstr(R"(["echo \\${HOME}", "\\${data} \\${", "a\\\\\\${"])"));
  const Result again = printed(result.out);
  EXPECT_EQ(again.out, result.out);
  EXPECT_THAT(again.err, IsEmpty());
}

TEST_F(LightningConfig, LeavesOutClassesThatChangeNoResultButNotTypos) {
  const Result result = printed(R"(
trainer:
  logger:
    - class_path: lightning.pytorch.loggers.WandbLogger
      init_args: { project: mine }
      dict_kwargs: { tags: [a] }
    - class_path: TensorBoardLogger
  plugins: [AsyncCheckpointIO, { class_path: SLURMEnvironment, init_args: { auto_requeue: false } }]
  profiler: { class_path: lightning.pytorch.profilers.PyTorchProfiler }
  strategy:
    class_path: DDPStrategy
    init_args: { cluster_environment: LightningEnvironment, dim: 0, check_reduction: false }
)");
  ASSERT_TRUE(succeeded(result));
  for (const char* name :
       {"WandbLogger", "AsyncCheckpointIO", "SLURMEnvironment", "PyTorchProfiler"}) {
    EXPECT_THAT(result.err, HasSubstr(name));
    EXPECT_THAT(result.out, Not(HasSubstr(name)));
  }
  EXPECT_THAT(result.out, AllOf(HasSubstr("TensorBoardLogger"), HasSubstr("profiler: trace")));
  for (const char* yaml : {"trainer: {logger: WandLogger}", "trainer: {plugins: MPIEnvironment}",
                           "trainer: {callbacks: ModelPruning}"})
    EXPECT_THAT(printed(yaml).err, HasSubstr("unknown class")) << yaml;
}

TEST_F(LightningConfig, RefusesLightning1sOptionsAsUnknown) {
  const Result result = printed("trainer: {gpus: null}");
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("unknown option 'trainer.gpus'"));
}

TEST_F(LightningConfig, ReadsASectionFromAFileOfItsOwn) {
  fs::create_directory(folder / "parts");
  folder.write("parts/trainer.yaml", "max_epochs: 7\ndefault_root_dir: out\ncallbacks: list.yml");
  folder.write("parts/list.yml", "- ZClip\n- class_path: Timer");
  const auto whole = AllOf(HasSubstr("max_epochs: 7"), HasSubstr("ZClip"), HasSubstr("Timer"),
                           HasSubstr("default_root_dir: " + in_folder("parts/out")));
  EXPECT_THAT(printed("trainer: parts/trainer.yaml").out, whole);
  EXPECT_THAT(
      printed("trainer: {max_steps: 3}", {"fit", "--trainer", folder / "parts/trainer.yaml"}).out,
      AllOf(whole, HasSubstr("max_steps: 3")));
  EXPECT_THAT(printed("model: gone.yaml").err, HasSubstr("gone.yaml: cannot read"));
}

TEST_F(LightningConfig, TakesTheSectionOfTheCommand) {
  const std::string both = "fit: {trainer: {max_epochs: 7}}\ntest: {trainer: {max_epochs: 9}}";
  EXPECT_THAT(printed(both, {"fit"}).out, HasSubstr("max_epochs: 7"));
  EXPECT_THAT(printed(both, {"test"}).out, HasSubstr("max_epochs: 9"));
  EXPECT_THAT(printed(both + "\nsubcommand: test", {}).out, HasSubstr("max_epochs: 9"));
  EXPECT_THAT(printed(both, {"validate"}).err, HasSubstr("so 'fit' is used"));
  EXPECT_THAT(printed(both + "\nmodel: Mlp").err, HasSubstr("Move it into that section"));
}

TEST_F(LightningConfig, TakesAPromptWithQuotesOrBracketsAsTyped) {
  const auto with = [&](const std::string& option, const std::string& value) {
    return printed(
        "data: TextData\nmodel: {class_path: Mlp, init_args: {sizes: [1, 1]}}\noptimizer: Adam",
        {"fit", option, value});
  };
  EXPECT_THAT(with("--data.prompts", R"("Hello," she said, "go")").out,
              HasSubstr(R"(["\"Hello,\" she said, \"go\""])"));
  EXPECT_THAT(with("--data.prompts", "[INST] Hi [/INST]").out,
              HasSubstr(R"(["[INST] Hi [/INST]"])"));
  EXPECT_THAT(with("--model.sizes", "7,16,3").err, HasSubstr("write '[7,16,3]'"));
  EXPECT_THAT(with("--optimizer.betas", "0.9,0.99").err, HasSubstr("write '[0.9,0.99]'"));
}

TEST_F(LightningConfig, TakesDottedKeysAddsToAListAndRefersToASingleLogger) {
  const fs::path more = folder.write("more.yaml", R"(
trainer.max_steps: 7
trainer:
  callbacks+:
    - class_path: ModelCheckpoint
      init_args: { dirpath: "${trainer.logger.init_args.save_dir}/kept" }
)");
  EXPECT_THAT(printed("trainer: {callbacks: ZClip, logger: {class_path: CSVLogger, init_args: "
                      "{save_dir: logs}}}",
                      {"fit", "--config", more})
                  .out,
              AllOf(HasSubstr("max_steps: 7"), HasSubstr("ZClip"),
                    HasSubstr("dirpath: " + in_folder("logs/kept"))));
}

}  // namespace
}  // namespace fulmen::test
