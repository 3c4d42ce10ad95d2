// Runs whose options are drawn at random. FULMEN_TEST_DRAWS=500 in the environment draws more.
#include <fulmen/core/random.h>

#include <regex>

#include "support/data_files.h"
#include "support/process.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using Words = std::vector<std::string>;

// The same on every platform, which the standard library's distributions are not.
class Draw {
 public:
  explicit Draw(uint64_t seed) : seed_(seed) {}

  int64_t below(size_t limit) { return static_cast<int64_t>(detail::mix(seed_, count_++) % limit); }
  bool one_in(size_t times) { return below(times) == 0; }
  std::string of(const Words& choices) { return choices[below(choices.size())]; }

 private:
  uint64_t seed_;
  uint64_t count_ = 0;
};

std::string object(const std::string& name, const std::string& arguments) {
  return "{class_path: " + name + ", init_args: {" + arguments + "}}";
}

// An epoch has 7 batches on one rank.
std::string model_and_data(Draw& draw) {
  if (draw.one_in(5)) {
    return "model: " + object("Gpt", "n_layer: 1, n_embd: 8, block_size: 8, dropout: 0.2") +
           "\ndata: " + object("TextData", "path: text.txt, block_size: 8, batch_size: 3") + "\n";
  }
  const bool has_batch_norm = draw.one_in(4);
  const std::string file = has_batch_norm ? "images" : "rows";
  return "model: " +
         (has_batch_norm ? object("ResNet", "depth: 8, width: 2, num_classes: 3")
                         : object("Mlp", "sizes: [36, 8, 3]")) +
         "\ndata: " +
         object("TensorData", "train: " + file + ", val: " + file +
                                  ", batch_size: 4, shuffle: " + draw.of({"true", "false"})) +
         "\n";
}

std::string optimizer_and_schedule(Draw& draw) {
  const std::string optimizer =
      draw.of({object("SGD", "lr: 0.1"), object("SGD", "lr: 0.05, momentum: 0.9, nesterov: true"),
               object("Adam", "lr: 0.02, amsgrad: true"), object("AdamW", "lr: 0.02"),
               object("RMSprop", "lr: 0.003, momentum: 0.5"), object("Muon", "lr: 0.02")});
  const std::string schedule =
      draw.of({"", "StepLR, init_args: {step_size: 2, gamma: 0.7}", "LinearLR",
               "CosineAnnealingWarmRestarts, init_args: {T_0: 3}",
               "OneCycleLR, init_args: {max_lr: 0.03, total_steps: 28}",
               "WarmupCosineLR, init_args: {warmup_steps: 2, total_steps: 28}",
               "ReduceLROnPlateau, init_args: {mode: max, patience: 0, factor: 0.8}"});
  if (schedule.empty()) return "optimizer: " + optimizer + "\n";
  return "optimizer: " + optimizer + "\nlr_scheduler: {interval: " + draw.of({"step", "epoch"}) +
         ", class_path: " + schedule + "}\n";
}

std::string callbacks(Draw& draw) {
  const Words others = {
      draw.of({object("EMAWeightAveraging", "decay: 0.6"),
               object("EMAWeightAveraging", "decay: 0.6, update_starting_at_epoch: 1"),
               object("StochasticWeightAveraging", "swa_lrs: 0.01, swa_epoch_start: 2")}),
      draw.of({"AutoClip", "UnitwiseClip", object("ZClip", "warmup_steps: 2")}),
      object("EarlyStopping", "monitor: val_loss, mode: max, patience: 3, strict: false"),
      draw.of({"LearningRateMonitor", "GradientMonitor"})};
  std::string list;
  for (const std::string& other : others) list += draw.one_in(2) ? other + ", " : "";
  // A name holds the score that the file was kept for, or nan if its weights were not validated.
  const std::string kept = "dirpath: kept, filename: '{step}_{val_loss:.9f}', ";
  list += object("ModelCheckpoint",
                 kept +
                     draw.of({"monitor: val_loss", "monitor: val_loss, save_top_k: 3",
                              "monitor: val_loss, mode: max", "save_top_k: -1"}) +
                     draw.of({"", "", ", every_n_train_steps: 2", ", every_n_epochs: 2",
                              ", save_on_train_epoch_end: true", ", save_weights_only: true"}));
  return list + ", " +
         object("ModelCheckpoint",
                "dirpath: each, filename: '{step}', every_n_train_steps: 1, save_top_k: -1");
}

std::string config_for(Draw& draw) {
  const std::string precision = draw.of(precisions());
  std::string config = "seed_everything: " + std::to_string(draw.below(1000)) + "\n";
  config += model_and_data(draw);
  config += optimizer_and_schedule(draw);
  if (precision == "16-mixed" || precision == "O1" || precision == "O2")
    config += "amp: {growth_interval: 3, init_scale: " + draw.of({"256", "1.0e+6"}) + "}\n";
  config += "trainer:\n  devices: 1\n  max_epochs: 4\n  log_every_n_steps: 1\n";
  if (test_accelerator() == "cuda") config += "  deterministic: true\n";
  config += "  precision: " + precision;
  config += "\n  accumulate_grad_batches: " + draw.of({"1", "2", "3"});
  config += draw.of({"", "\n  gradient_clip_val: 0.3",
                     "\n  gradient_clip_val: 0.05\n  gradient_clip_algorithm: value"});
  config += draw.of({"", "\n  val_check_interval: 2", "\n  val_check_interval: 0.5",
                     "\n  check_val_every_n_epoch: 2",
                     "\n  val_check_interval: 5\n  check_val_every_n_epoch: null"});
  return config + "\n  callbacks: [" + callbacks(draw) + "]\n";
}

class Combination : public testing::TestWithParam<int> {
 protected:
  Result fit_in(const TempDir& folder, Words words = {}) const {
    seed_everything(0);
    const at::Tensor x = at::randn({27, 1, 6, 6});
    const at::Tensor y = at::randint(3, {27}, at::kLong);
    write_tensors(folder / "images", {{"x", x}, {"y", y}});
    write_tensors(folder / "rows", {{"x", x.flatten(1)}, {"y", y}});
    folder.write("text.txt", read_text(source_path("LICENSE")).substr(200, 185));
    words.insert(words.begin(), {"fit", "--config", folder.write("run.yaml", config),
                                 "--trainer.default_root_dir", folder.path()});
    if (!on_two_ranks) return run(words);
    return Process(two_ranks(words, strategy), "export OMP_NUM_THREADS=1").wait();
  }

  void expect_scores_as_logged(const TempDir& folder) const {
    const std::vector<double> logged =
        column_of(rows_with(folder / "version_0/metrics.csv", "val_loss"), "val_loss");
    for (const fs::path& path : fs::directory_iterator(folder / "kept")) {
      const std::string name = path.stem();
      const double score = std::stod(name.substr(name.rfind('=') + 1));
      if (std::isnan(score)) continue;
      EXPECT_THAT(logged, testing::Contains(DoubleNear(score, 1e-6 * score))) << name;
      const Result result = run({"validate", "--ckpt_path", path, "--trainer.devices=1"});
      std::smatch found;
      ASSERT_TRUE(std::regex_search(result.out, found, std::regex(R"(val_loss +(\S+))")))
          << result.err;
      // Two ranks cut the validation data into other batches, which 16 bits round in other ways.
      EXPECT_NEAR(std::stod(found[1]), score, (on_two_ranks ? 2e-4 : 1e-6) * score) << name;
    }
  }

  Draw draw{static_cast<uint64_t>(GetParam())};
  const bool on_two_ranks = draw.one_in(8);
  const std::string config = config_for(draw);
  const std::string strategy = draw.of({"ddp", "zero"});
};

int draws() {
  const char* asked = std::getenv("FULMEN_TEST_DRAWS");
  return asked != nullptr ? std::stoi(asked) : 36;
}
INSTANTIATE_TEST_SUITE_P(Drawn, Combination, testing::Range(0, draws()));

TEST_P(Combination, ResumesBitForBitAndKeepsWeightsThatScoreAsLogged) {
  SCOPED_TRACE(config + (on_two_ranks ? "on two ranks, by " + strategy : ""));
  const TempDir whole;
  ASSERT_TRUE(succeeded(fit_in(whole)));
  const State expected = read_safetensors(last_of(whole));
  const std::string step = std::to_string(1 + draw.below(expected.integer("progress.global_step")));

  // From a run that a limit has stopped there, or from a periodic checkpoint.
  const TempDir broken;
  const bool by_limit = draw.one_in(2);
  SCOPED_TRACE("resumed at step " + step + (by_limit ? ", after a limit" : ""));
  if (by_limit) {
    const Result stopped = fit_in(broken, {"--trainer.max_steps", step});
    ASSERT_TRUE(has_made_no_step(stopped) || succeeded(stopped)) << stopped.err;
  }
  const fs::path start =
      by_limit ? last_of(broken) : whole / ("each/step=" + step + ".safetensors");
  ASSERT_TRUE(succeeded(fit_in(broken, {"--ckpt_path", start})));
  std::vector<std::string> changed =
      differences(expected, read_safetensors(last_of(broken, by_limit ? 1 : 0)));
  // The lists of kept files differ, since those of the first run are in another folder.
  std::erase_if(changed, [](const std::string& name) {
    return name.find("callbacks.ModelCheckpoint") != std::string::npos;
  });
  EXPECT_THAT(changed, IsEmpty());
  expect_scores_as_logged(whole);
}

}  // namespace
}  // namespace fulmen::test
