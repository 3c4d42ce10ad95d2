#include <fcntl.h>
#include <fstream>
#include <sys/file.h>

#include "support/data_files.h"
#include "support/process.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

void flip_byte(const fs::path& path, size_t from_end) {
  std::string bytes = read_text(path);
  bytes[bytes.size() - from_end] ^= 1;
  std::ofstream(path, std::ios::binary) << bytes;
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

class Checkpoint : public testing::Test {
 protected:
  std::vector<std::string> command(const std::vector<std::string>& more) const {
    std::vector<std::string> words = {"fit", "--config", mlp_config(), "--trainer.default_root_dir",
                                      root.path()};
    words.insert(words.end(), more.begin(), more.end());
    return words;
  }
  Result fit_to(int steps, std::vector<std::string> more = {}) const {
    more.insert(more.begin(), {"--ckpt_path=last", "--trainer.max_steps=" + std::to_string(steps)});
    return run(command(more));
  }

  TempDir root;
  const std::vector<std::string> keep_each = {
      "--trainer.callbacks=ModelCheckpoint", "--trainer.callbacks.every_n_train_steps=2",
      "--trainer.callbacks.save_top_k=-1", "--trainer.callbacks.filename={step}"};
};

TEST_F(Checkpoint, WithAnyByteFlippedIsRefused) {
  Probe probe;
  Trainer({.max_epochs = 1, .default_root_dir = root.path()}).fit(probe, gradients_of({1}));
  const std::string whole = read_text(last_of(root));
  // The random state is most of the file, and one stretch of it is like another.
  for (size_t at = 0; at < whole.size(); at += at + 5000 < whole.size() ? 1 : 50) {
    std::string bytes = whole;
    bytes[at] = static_cast<char>(bytes[at] ^ (1U << at % 8));
    const fs::path path = root.write("flipped", bytes);
    const RunOptions run =
        at % 2 == 0 ? RunOptions{.ckpt_path = path} : RunOptions{.weights_path = path};
    ASSERT_THAT(
        error_of<InputError>([&] { Trainer(quiet()).fit(probe, gradients_of({1}), {}, run); }),
        HasSubstr("flipped: "))
        << at;
  }
}

TEST_F(Checkpoint, ThatIsDamagedExits2WhenNamedOrWhenItIsTheOnlyOne) {
  fit_to(2);
  flip_byte(last_of(root), 6000);
  for (const Result& result : {fit_to(4), fit_to(4, {"--ckpt_path", last_of(root)})}) {
    EXPECT_EQ(result.status, 2);
    EXPECT_THAT(result.err, HasSubstr("last.safetensors: is damaged"));
  }
  EXPECT_THAT(names_in(root.path()), ElementsAre("version_0"));
}

TEST_F(Checkpoint, LastStartsAfreshWithANoteWhenThereIsNone) {
  const Result result = fit_to(1);
  EXPECT_TRUE(succeeded(result));
  EXPECT_THAT(result.err, HasSubstr("no checkpoint under"));
}

TEST_F(Checkpoint, LastFallsBackToTheNewestWholeOne) {
  fit_to(1);
  fit_to(5, keep_each);
  const auto expect_fallback = [&](const std::string& to) {
    const Result result = fit_to(6, {"--trainer.enable_checkpointing=false"});
    EXPECT_TRUE(succeeded(result));
    EXPECT_THAT(result.err, AllOf(HasSubstr(last_of(root, 1).string()),
                                  HasSubstr("falling back to the newest whole checkpoint, " +
                                            (root / to).string())));
  };
  flip_byte(last_of(root, 1), 6000);
  expect_fallback("version_1/checkpoints/step=4.safetensors");
  fs::resize_file(root / "version_1/checkpoints/step=4.safetensors", 3000);
  expect_fallback("version_1/checkpoints/step=2.safetensors");
  fs::resize_file(root / "version_1/checkpoints/step=2.safetensors", 0);
  expect_fallback("version_0/checkpoints/last.safetensors");
}

TEST_F(Checkpoint, LastFallsBackToAnotherFolderButNotToAnotherRunsFile) {
  const TempDir shared;
  std::vector<std::string> words = keep_each;
  words.insert(words.end(), {"--trainer.callbacks.dirpath", shared.path(),
                             "--trainer.callbacks.enable_version_counter=false"});
  fit_to(5, words);
  fs::resize_file(last_of(root), 3000);
  fs::copy(source_path("tests/checkpoints/format_1.safetensors"), shared / "step=4.safetensors",
           fs::copy_options::overwrite_existing);
  EXPECT_THAT(fit_to(6).err,
              HasSubstr("Resuming from " + (shared / "step=2.safetensors").string()));
}

TEST_F(Checkpoint, OfANewerFormatIsRefusedByNameAndNotPassedOver) {
  fit_to(1);
  fit_to(2);
  State file = read_safetensors(last_of(root, 1));
  file.set_text("fulmen_format_version", "12");
  write_safetensors(last_of(root, 1), file);
  EXPECT_THAT(fit_to(3, {"--trainer.fast_dev_run=1"}).err,
              AllOf(HasSubstr("damaged rather than newer"), HasSubstr("falling back")));
  file.set_text("fulmen_checksum", "of another kind");
  write_safetensors(last_of(root, 1), file);
  const Result result = fit_to(3);
  EXPECT_EQ(result.status, 2);
  EXPECT_THAT(result.err, HasSubstr("has format version 12, and this fulmen reads up to 3"));
}

TEST_F(Checkpoint, OutlastsAFullDisk) {
  const TempDir saves;
  const std::vector<std::string> words = {"--trainer.callbacks=ModelCheckpoint",
                                          "--trainer.callbacks.every_n_train_steps=1",
                                          "--trainer.callbacks.filename=only",
                                          "--trainer.callbacks.dirpath",
                                          saves.path(),
                                          "--ckpt_path=last"};
  fit_to(2, words);
  const std::string before = read_text(saves / "only.safetensors");
  const Result result = Process(command(words), "ulimit -f 16").wait();
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("only.safetensors: cannot write this file: File too large"));
  EXPECT_TRUE(read_text(saves / "only.safetensors") == before);
  EXPECT_THAT(names_in(saves.path()), ElementsAre("only.safetensors"));
}

TEST_F(Checkpoint, TheLogEndsWithAWholeLineOnAFullDisk) {
  const Result result =
      Process(command({"--trainer.enable_checkpointing=false", "--trainer.max_epochs=99"}),
              "ulimit -f 16")
          .wait();
  EXPECT_EQ(result.status, 1);
  EXPECT_THAT(result.err, HasSubstr("metrics.csv: cannot add a row"));
  EXPECT_THAT(read_text(root / "version_0/metrics.csv"), testing::EndsWith("\n"));
  EXPECT_GT(rows_with(root / "version_0/metrics.csv", "train_loss").size(), 50);
}

TEST_F(Checkpoint, LeftoversAreRemovedButNotAWriteUnderWay) {
  fit_to(1);
  const fs::path folder = last_of(root).parent_path();
  root.write(folder / ".fulmen-dead.tmp", "half");
  root.write(folder / "notes.tmp", "the user's");
  const int busy = open(root.write(folder / ".fulmen-busy.tmp", "half").c_str(), O_WRONLY);
  flock(busy, LOCK_EX);
  fit_to(2);
  close(busy);
  EXPECT_THAT(names_in(folder), ElementsAre(".fulmen-busy.tmp", "last.safetensors", "notes.tmp"));
}

TEST_F(Checkpoint, AFolderThatCannotBeWrittenIsAnErrorBeforeTraining) {
  // Permissions would not stop root.
  for (const fs::path& folder : {root.write("file", "") / "inside", fs::path("/proc/self")}) {
    const auto saver = std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.dirpath = folder});
    for (const TrainerOptions& options :
         {TrainerOptions{.max_epochs = 1, .default_root_dir = folder},
          TrainerOptions{.max_epochs = 1, .default_root_dir = root.path(), .callbacks = {saver}}}) {
      Probe probe;
      EXPECT_THAT(error_of<InputError>([&] { Trainer(options).fit(probe, gradients_of({1})); }),
                  AllOf(HasSubstr(folder.string()), HasSubstr("one that you can write to")));
      EXPECT_EQ(probe.moved(), 0);
    }
  }
}

TEST_F(Checkpoint, AMetricsNameCannotSteerItOutOfItsFolder) {
  Probe probe;
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    probe.log("../../up", 1);
    return probe.w * 1;
  };
  const auto saver = std::make_shared<ModelCheckpoint>(
      ModelCheckpointOptions{.filename = "{../../up}", .monitor = "../../up", .mode = "min"});
  Trainer({.max_epochs = 1, .default_root_dir = root.path(), .callbacks = {saver}})
      .fit(probe, gradients_of({1}));
  EXPECT_THAT(names_in(last_of(root).parent_path()),
              ElementsAre(".._.._up=1.safetensors", "last.safetensors"));
}

TEST_F(Checkpoint, RunsStartedAtOnceGetAFolderEach) {
  std::deque<Process> runs;
  for (int count = 0; count < 4; ++count) runs.emplace_back(command({"--trainer.max_steps=2"}));
  std::set<std::string> folders;
  for (Process& process : runs) {
    const Result result = process.wait();
    EXPECT_TRUE(succeeded(result));
    folders.insert(result.out);
  }
  EXPECT_EQ(folders.size(), 4);
}

class KeptCheckpoint : public Checkpoint {
 protected:
  Result resume(const std::string& name, const char* steps) const {
    return run({"fit", "--ckpt_path", source_path("tests/checkpoints/" + name), "--data.train",
                data, "--data.val", has_validation ? data : "null", "--trainer.default_root_dir",
                root.path(), "--trainer.max_steps", steps});
  }

  // Whatever is read is written again. A later fulmen may write more.
  void expect_whole(const std::string& name, const char* steps) const {
    ASSERT_TRUE(succeeded(resume(name, steps)));
    const State old = read_safetensors(source_path("tests/checkpoints/" + name));
    std::vector<std::string> lost = differences(old, read_safetensors(last_of(root)));
    std::erase_if(lost, [&](const std::string& key) { return !old.contains(key); });
    EXPECT_THAT(lost, IsEmpty());
  }

  std::string data = mlp_config().parent_path() / "data.safetensors";
  bool has_validation = true;
};

// Each was written by the config of its name, which stops in the middle of an epoch.
TEST_F(KeptCheckpoint, OfFormat1WithCallbacksOpensWholeAndTrainsOn) {
  has_validation = false;
  expect_whole("format_1_callbacks.safetensors", "5");
  ASSERT_TRUE(succeeded(resume("format_1_callbacks.safetensors", "-1")));
  // The ends of the run that wrote it, left unbroken.
  const State end = read_safetensors(last_of(root, 1));
  EXPECT_NEAR(end.tensor("model.layers.0.bias")[1].item<double>(), -0.043198, 1e-5);
  EXPECT_NEAR(end.tensor("callbacks.EMAWeightAveraging.0.average.layers.0.bias")[1].item<double>(),
              -0.036522, 1e-5);
}

TEST_F(KeptCheckpoint, OfFormat1OpensWholeAndTrainsOn) {
  expect_whole("format_1.safetensors", "9");
  ASSERT_TRUE(succeeded(resume("format_1.safetensors", "13")));
  // The losses of the run that wrote it, left unbroken.
  EXPECT_THAT(column_of(rows_with(root / "version_1/metrics.csv", "train_loss"), "train_loss"),
              testing::Pointwise(testing::DoubleNear(5e-3), {1.9638, 1.8105, 1.8004, 1.7397}));
}

}  // namespace
}  // namespace fulmen::test
