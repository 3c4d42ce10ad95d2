// No command harms a file that is not its own, or loses what it was to write.
#include <fulmen/trainer/csv_logger.h>

#include "support/data_files.h"
#include "support/process.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using Files = std::map<fs::path, size_t>;

// A hash of each file below the folder.
Files files_in(const fs::path& folder) {
  Files files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file())
      files[entry.path().lexically_relative(folder)] = std::hash<std::string>()(read_text(entry));
  }
  return files;
}

// A project that writes to every place that a config can name.
class OwnFiles : public testing::Test {
 protected:
  OwnFiles() {
    fs::create_directory(project);
    fs::copy(mlp_config().parent_path() / "data.safetensors", project);
    root.write(config, R"(
seed_everything: 1
trainer:
  max_epochs: 2
  default_root_dir: runs
  log_every_n_steps: 1
  logger:
    - { class_path: CSVLogger, init_args: { save_dir: logs, version: mine } }
    - { class_path: TensorBoardLogger, init_args: { save_dir: board, version: mine } }
  callbacks:
    - class_path: ModelCheckpoint
      init_args: { dirpath: saved, monitor: val_loss, save_last: true }
model: { class_path: Mlp, init_args: { sizes: [49, 10] } }
data:
  class_path: TensorData
  init_args: { train: data.safetensors, val: data.safetensors, test: data.safetensors, batch_size: 40 }
optimizer: { class_path: SGD, init_args: { lr: 0.1 } }
)");
    first = run({"fit", "--config", config});
  }

  // Runs from a working directory, and expects that the project keeps each file as it is.
  Result leaving_the_project_alone(const fs::path& folder,
                                   const std::vector<std::string>& words) const {
    const Files before = files_in(project);
    const Result result = Process(words, "cd '" + folder.string() + "'").wait();
    EXPECT_TRUE(succeeded(result));
    EXPECT_EQ(files_in(project), before);
    return result;
  }

  TempDir root;
  const fs::path project = root / "project";
  const fs::path config = project / "run.yaml";
  const fs::path best = project / "saved/epoch=1-step=8.safetensors";
  Result first;
};

TEST_F(OwnFiles, AResumeKeepsTheFileThatItWasGiven) {
  const std::string before = read_text(best);
  ASSERT_TRUE(
      succeeded(run({"fit", "--config", config, "--ckpt_path", best, "--trainer.max_epochs=4"})));
  EXPECT_TRUE(read_text(best) == before);
  EXPECT_TRUE(fs::exists(project / "saved/epoch=3-step=16.safetensors"));
}

TEST_F(OwnFiles, ACopiedProjectGoesOnInTheCopy) {
  const std::vector<std::vector<std::string>> starts = {
      {"--ckpt_path", "runs/version_0/checkpoints/last.safetensors"},
      {"--ckpt_path", "saved/last.safetensors"},
      {"--ckpt_path", "last", "--trainer.default_root_dir", "runs"},
      {"--ckpt_path", "last", "--config", "runs/version_0/config.yaml"},
      {"--ckpt_path", "last", "--config", "run.yaml"}};
  for (std::vector<std::string> words : starts) {
    SCOPED_TRACE(testing::PrintToString(words));
    const TempDir copy;
    fs::copy(project, copy.path(), fs::copy_options::recursive);
    words.insert(words.end(), {"--trainer.max_epochs=3", "fit"});
    leaving_the_project_alone(copy.path(), words);
    EXPECT_TRUE(fs::exists(copy / "saved/epoch=2-step=12.safetensors"));
    EXPECT_TRUE(fs::exists(copy / "runs/version_1/checkpoints/last.safetensors"));
  }
}

TEST_F(OwnFiles, ACheckpointThatIsSentAloneWritesWhereItIsUsed) {
  const TempDir elsewhere;
  fs::copy(best, elsewhere / "sent.safetensors");
  leaving_the_project_alone(elsewhere.path(),
                            {"fit", "--ckpt_path=sent.safetensors", "--trainer.max_epochs=3"});
  EXPECT_TRUE(fs::exists(elsewhere / "version_0/checkpoints/last.safetensors"));
  EXPECT_TRUE(fs::exists(elsewhere / "sent.safetensors"));
}

TEST_F(OwnFiles, OtherCommandsLeaveTheRealRunAlone) {
  const Files before = files_in(project);
  const std::vector<std::vector<std::string>> commands = {
      {"compare", "--precisions=32-true,bf16-mixed", "--tolerance=1"},
      {"lr-find", "--num_training=20"},
      {"validate", "--ckpt_path=best"},
      {"test", "--ckpt_path=last"},
      {"predict", "--ckpt_path=last"}};
  for (std::vector<std::string> words : commands) {
    SCOPED_TRACE(words.front());
    words.insert(words.end(), {"--config", config});
    EXPECT_TRUE(succeeded(run(words)));
    const Files after = files_in(project);
    for (const auto& [name, hash] : before)
      EXPECT_TRUE(after.contains(name) && after.at(name) == hash) << name;
    EXPECT_EQ(files_in(project / "saved").size(), 2);
    EXPECT_THAT(run({"validate", "--config", config, "--ckpt_path=last"}).err,
                HasSubstr("version_0/checkpoints/last.safetensors (step 8)"));
  }
}

TEST_F(OwnFiles, BestIsTheCheckpointThatFitHasPrinted) {
  EXPECT_THAT(first.out, HasSubstr("is " + best.string()));
  // Two more epochs that only make things worse.
  run({"fit", "--config", config, "--ckpt_path=last", "--trainer.max_epochs=4",
       "--optimizer.maximize=true"});
  EXPECT_THAT(run({"validate", "--config", config, "--ckpt_path=best"}).err,
              HasSubstr("Loaded " + best.string()));
}

TEST_F(OwnFiles, AResumeDoesNotReplaceAFileThatAnotherRunHasPutUnderItsName) {
  const auto fit_to = [&](const char* epochs, const fs::path& start) {
    return run({"fit", "--config", config, "--trainer.callbacks.filename=top",
                "--trainer.max_epochs", epochs, "--ckpt_path", start});
  };
  fit_to("3", "last");
  const fs::path start = project / "runs/version_1/checkpoints/last.safetensors";
  fit_to("9", start);
  const std::string better = read_text(project / "saved/top.safetensors");
  EXPECT_THAT(fit_to("4", start).err, HasSubstr("is not this run's any more"));
  EXPECT_TRUE(read_text(project / "saved/top.safetensors") == better);
  EXPECT_TRUE(fs::exists(project / "saved/top-v1.safetensors"));
}

TEST_F(OwnFiles, ASaverThatIsAddedOnAResumeDoesNotTakeAnothersFiles) {
  const std::string archive = "{class_path: ModelCheckpoint, init_args: {dirpath: '" +
                              (project / "all").string() + "', save_top_k: -1}}";
  const std::string rolling = "{class_path: ModelCheckpoint, init_args: {dirpath: '" +
                              (project / "all").string() + "', filename: recent}}";
  run({"fit", "--config", config, "--trainer.callbacks", "[" + archive + "]"});
  run({"fit", "--config", config, "--trainer.callbacks", "[" + rolling + ", " + archive + "]",
       "--ckpt_path=last", "--trainer.max_epochs=3"});
  EXPECT_EQ(files_in(project / "all").size(), 4);
}

TEST_F(OwnFiles, ARunFolderThatIsRenamedStaysUnderItsRoot) {
  fs::rename(project / "runs/version_0", project / "runs/baseline");
  EXPECT_THAT(
      run({"fit", "--ckpt_path", project / "runs/baseline/checkpoints/last.safetensors"}).out,
      HasSubstr("Results are in " + (project / "runs/version_0").string()));
}

TEST_F(OwnFiles, ResultsThatCannotBeWrittenExit1) {
  for (const char* words : {"fit --print_config", "validate --ckpt_path last", "--help"}) {
    const std::string line = std::string(R"("$0" )") + words + R"( --config "$1" >/dev/full)";
    const Result result = Process({"-c", line, program_path(), config}, "true", "sh").wait();
    EXPECT_EQ(result.status, 1) << words;
    EXPECT_THAT(result.err, HasSubstr("could not be written to stdout")) << words;
  }
}

class RunFolder : public testing::Test {
 protected:
  TrainerOptions options(TrainerOptions given) const {
    given = quiet(given);
    given.enable_checkpointing = given.logger = true;
    given.default_root_dir = root.path();
    given.log_every_n_steps = 1;
    given.callbacks.push_back(spy);
    return given;
  }

  TempDir root;
  Probe probe;
  std::shared_ptr<Spy> spy = std::make_shared<Spy>();
};

TEST_F(RunFolder, BestInCppIsThatOfTheTrainersOwnFit) {
  probe.validate = [&](const Batch& /*batch*/) { probe.log("val_loss", (probe.w + 2).square()); };
  Trainer trainer(
      options({.max_epochs = 4, .callbacks = {made<ModelCheckpoint>({.monitor = "val_loss"})}}));
  trainer.fit(probe, gradients_of({1}), gradients_of({1}));
  EXPECT_EQ(trainer.validate(probe, gradients_of({1}), {.ckpt_path = "best"}).at("val_loss"), 0);
  EXPECT_EQ(probe.moved(), 2);
}

TEST_F(RunFolder, ASecondResumeOfLastIsRefusedWhileTheFirstRuns) {
  std::string refusal;
  spy->epoch_end = [&](Context& /*context*/) {
    Probe other;
    TrainerOptions second = options({});
    second.callbacks.clear();
    refusal = error_of<InputError>(
        [&] { Trainer(second).fit(other, gradients_of({1}), {}, {.ckpt_path = "last"}); });
  };
  Trainer(options({})).fit(probe, gradients_of({1}), {}, {.ckpt_path = "last"});
  EXPECT_THAT(refusal, HasSubstr("a fit is still running"));
  EXPECT_FALSE(fs::exists(root / "version_1"));
}

TEST_F(RunFolder, IsMadeAgainWhateverIsRemovedFromIt) {
  for (const char* removed : {"", "checkpoints", "metrics.csv", "config.yaml"}) {
    SCOPED_TRACE(removed);
    spy->batch_end = [&](Context& context) {
      if (context.global_step() == 3) fs::remove_all(context.run_dir() / removed);
    };
    probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
      probe.log("train_loss", 1);
      return probe.w * 1;
    };
    Trainer trainer(options({.max_epochs = 2}));
    trainer.fit(probe, gradients_of({1, 1}), {}, {.config = "# mine\n"});
    const fs::path folder = trainer.run_dir().value_or("");
    EXPECT_TRUE(fs::exists(folder / "checkpoints/last.safetensors"));
    EXPECT_EQ(read_text(folder / "config.yaml"), "# mine\n");
    EXPECT_THAT(column_of(rows_with(folder / "metrics.csv", "train_loss"), "step"),
                ElementsAre(0, 1, 2, 3));
  }
}

TEST_F(RunFolder, KeepsBothTheLogAndAFileThatAnEditorPutInItsPlace) {
  spy->batch_end = [&](Context& context) {
    context.log("value", 1);
    if (context.global_step() == 2)
      fs::rename(root.write("edited", "my notes\n"), context.run_dir() / "metrics.csv");
  };
  Trainer(options({})).fit(probe, gradients_of({1, 1, 1}));
  EXPECT_EQ(rows_with(root / "version_0/metrics.csv", "value").size(), 3);
  EXPECT_EQ(read_text(root / "version_0/metrics-1.csv"), "my notes\n");
}

TEST_F(RunFolder, DoesNotFillWithCopiesWhenTwoLoggersHaveOnePath) {
  spy->batch_end = [](Context& context) { context.log("value", 1); };
  Trainer(options({.loggers = {made<CSVLogger>({}), made<CSVLogger>({})}}))
      .fit(probe, gradients_of(std::vector(30, 1.0)));
  EXPECT_LT(files_in(root.path()).size(), 8);
  EXPECT_EQ(rows_with(root / "version_0/metrics.csv", "value").size(), 30);
}

TEST_F(RunFolder, GetsItsLastCheckpointAsOftenAsAsked) {
  std::vector<int64_t> saved_steps;
  spy->batch_end = [&](Context& /*context*/) {
    const bool is_there = fs::exists(last_of(root));
    saved_steps.push_back(is_there ? read_safetensors(last_of(root)).integer("progress.global_step")
                                   : 0);
  };
  Trainer(options({.max_epochs = 7, .save_last_every_n_epochs = 3})).fit(probe, gradients_of({1}));
  EXPECT_THAT(saved_steps, ElementsAre(0, 0, 0, 3, 3, 3, 6));
  EXPECT_EQ(read_safetensors(last_of(root)).integer("progress.global_step"), 7);
}

TEST_F(RunFolder, HoldsCheckpointsThatDoNotGrowWithTheirNumber) {
  const auto saver = made<ModelCheckpoint>({.filename = "{step}", .save_top_k = -1});
  Trainer(options({.max_epochs = 90, .callbacks = {saver}})).fit(probe, gradients_of({1}));
  const auto size_at = [&](const std::string& step) {
    return fs::file_size(root / ("version_0/checkpoints/step=" + step + ".safetensors"));
  };
  EXPECT_LT(size_at("90"), size_at("30") + 100);
}

}  // namespace
}  // namespace fulmen::test
