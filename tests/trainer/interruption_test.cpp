#include "support/data_files.h"
#include "support/process.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// Keeps a list of the hooks that end a run, and acts in one that the test chooses.
struct Witness : Callback {
  void setup(Context& /*context*/, Stage /*stage*/) override { at("setup"); }
  void on_before_optimizer_step(Context& context, Gradients& /*gradients*/) override {
    if (context.global_step() == 3) at("on_before_optimizer_step");
  }
  void on_train_end(Context& /*context*/) override { at("on_train_end"); }
  void on_exception(Context& context, const std::exception& /*error*/) override {
    seen.emplace_back("on_exception");
    if (save_to) context.save_checkpoint(*save_to, /*weights_only=*/false);
  }
  void teardown(Context& /*context*/, Stage /*stage*/) override {
    seen.emplace_back("teardown");
    at("teardown");
  }
  void at(const std::string& hook) const {
    if (hook == acts_in) action();
  }

  std::string acts_in;
  std::function<void()> action = [] { throw std::runtime_error("boom"); };
  std::optional<fs::path> save_to;
  std::vector<std::string> seen;
};

class Ending : public testing::Test {
 protected:
  // Two epochs, of two windows of 4 batches each.
  void fit_probe(const RunOptions& run = {}) {
    options.callbacks.push_back(witness);
    Trainer(options).fit(probe, gradients_of(std::vector<double>(8, 1)), gradients_of({1, 1, 1}),
                         run);
  }
  void raise_in_batch(int signal, int64_t batch) {
    probe.step = [this, signal, batch](const Batch& /*batch*/, int64_t index) {
      // Ctrl-C also ends a `tee` that the output goes to.
      if (index == batch) std::raise(SIGPIPE);
      if (index == batch) std::raise(signal);
      return probe.w * 1;
    };
  }
  double saved_weight() const {
    return read_safetensors(last_of(root)).tensor("model.w").item<double>();
  }

  TempDir root;
  Probe probe;
  std::shared_ptr<Witness> witness = std::make_shared<Witness>();
  TrainerOptions options{.max_epochs = 2,
                         .accumulate_grad_batches = 4,
                         .num_sanity_val_steps = 0,
                         .default_root_dir = root.path()};
};

TEST_F(Ending, BySignalFinishesTheWindowAndSaves) {
  raise_in_batch(SIGTERM, 1);
  EXPECT_THAT(error_of<Interrupted>([&] { fit_probe(); }),
              HasSubstr("Stopped by SIGTERM at step 1"));
  EXPECT_EQ(saved_weight(), -1);
  EXPECT_EQ(read_safetensors(last_of(root)).integer("progress.batch"), 4);
  EXPECT_THAT(witness->seen, ElementsAre("on_exception", "teardown"));
  EXPECT_EQ(std::signal(SIGTERM, SIG_DFL), SIG_DFL);
}

TEST_F(Ending, BySignalDoesNotWaitForAValidation) {
  int batches = 0;
  probe.validate = [&](const Batch& /*batch*/) {
    if (++batches == 1) std::raise(SIGUSR1);
  };
  witness->save_to = root / "own";
  EXPECT_THROW(fit_probe(), Interrupted);
  EXPECT_EQ(batches, 1);
  EXPECT_EQ(saved_weight(), -2);
  witness = std::make_shared<Witness>();
  fit_probe({.ckpt_path = root / "own"});
  EXPECT_EQ(batches, 1 + 2 * 3);
}

TEST_F(Ending, BySignalInTheLastHooksIsNotLost) {
  witness->acts_in = "on_train_end";
  witness->action = [] { std::raise(SIGINT); };
  EXPECT_THROW(fit_probe(), Interrupted);
  EXPECT_EQ(saved_weight(), -4);
}

TEST_F(Ending, ByASecondSigintIsAtOnce) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  witness->acts_in = "on_before_optimizer_step";
  witness->action = [] {
    std::raise(SIGINT);
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    std::raise(SIGINT);
    std::abort();
  };
  options = quiet(options);
  // The process that dies has a folder of its own, and no chance to remove it later.
  fs::remove(root.path());
  EXPECT_EXIT(fit_probe(), testing::ExitedWithCode(130), "Stopped at once by SIGINT");
}

TEST_F(Ending, BySignalExitsTheProgramWith128MoreThanIt) {
  const TempDir folder;
  std::string numbers;
  for (int number = 0; number < 300'000; ++number) numbers += std::to_string(number) + "\n";
  const fs::path text = folder.write("numbers.txt", numbers);
  int version = 0;
  int64_t steps = 0;
  for (const int signal : {SIGTERM, SIGINT, SIGUSR1}) {
    // No epoch ends, so only the signal can have saved.
    Process process({"fit", "--model=Lstm", "--model.hidden_size=8", "--data=TextData",
                     "--data.path", text, "--data.batch_size=1", "--data.block_size=2",
                     "--trainer.max_epochs=1", "--trainer.log_every_n_steps=1",
                     "--trainer.default_root_dir", root.path(), "--ckpt_path=last"});
    const fs::path log = root / ("version_" + std::to_string(version)) / "metrics.csv";
    ASSERT_TRUE(appears(log));
    for (int tries = 0; tries < 6000 && fs::file_size(log) < 200; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    process.send(signal);
    const Result result = process.wait();
    EXPECT_EQ(result.status, 128 + signal) << result.err;
    const std::vector<Row> rows = rows_with(log, "train_loss");
    EXPECT_EQ(rows.at(0).at("step"), steps);
    steps = read_safetensors(last_of(root, version++)).integer("progress.global_step");
    EXPECT_EQ(rows.back().at("step"), steps - 1);
  }
}

TEST_F(Ending, ByExceptionNamesTheHookAndStepAndKeepsTheGoodCheckpoint) {
  struct Buffered : Logger {
    void log_metrics(const Metrics& /*metrics*/, int64_t /*step*/) override { ++waiting; }
    void flush() override { written += std::exchange(waiting, 0); }
    int waiting = 0;
    int written = 0;
  };
  const auto logger = std::make_shared<Buffered>();
  options.loggers = {logger};
  options.log_every_n_steps = 1;
  witness->acts_in = "on_before_optimizer_step";
  witness->save_to = last_of(root);
  EXPECT_THAT(stderr_of([&] { EXPECT_THROW(fit_probe(), std::runtime_error); }),
              HasSubstr("Witness::on_before_optimizer_step failed at step 3 of epoch 1"));
  EXPECT_THAT(witness->seen, ElementsAre("on_exception", "teardown"));
  EXPECT_EQ(logger->written, 3);
  EXPECT_EQ(saved_weight(), -2);
  EXPECT_EQ(read_safetensors(last_of(root).replace_filename("last-after-error.safetensors"))
                .tensor("model.w")
                .item<double>(),
            -3);
}

TEST_F(Ending, ByExceptionAfterTheLastStepLosesNoTraining) {
  witness->acts_in = "on_train_end";
  EXPECT_THROW(fit_probe(), std::runtime_error);
  EXPECT_EQ(saved_weight(), -4);
}

TEST_F(Ending, ByAnyThrowTearsEachCallbackDownOnce) {
  for (const char* hook : {"setup", "teardown"}) {
    const auto other = std::make_shared<Witness>();
    witness = std::make_shared<Witness>();
    other->acts_in = hook;
    other->action = [] { throw 1; };  // NOLINT(bugprone-std-exception-baseclass)
    options.callbacks = {other};
    EXPECT_THAT(stderr_of([&] { EXPECT_THROW(fit_probe(), int); }),
                HasSubstr(std::string("Witness::") + hook + " failed"));
    EXPECT_THAT(witness->seen, ElementsAre("on_exception", "teardown"));
    EXPECT_EQ(std::ranges::count(other->seen, "teardown"), 1);
  }
}

TEST(HostProgram, KeepsItsOwnSignalHandlersIfItAsksTo) {
  static volatile std::sig_atomic_t handled = 0;
  const auto earlier = std::signal(SIGUSR1, [](int /*signal*/) { handled = handled + 1; });
  struct Raises : Callback {
    void on_train_epoch_start(Context& /*context*/) override { std::raise(SIGUSR1); }
  };
  Probe probe;
  fit(probe, gradients_of({1}),
      {.max_epochs = 2, .callbacks = {std::make_shared<Raises>()}, .handle_signals = false});
  EXPECT_EQ(probe.moved(), 2);
  EXPECT_TRUE(succeeded(run_in(TempDir(), "fit", mlp_config(),
                               {"--trainer.callbacks=Raises", "--trainer.handle_signals=false"},
                               App().add<Raises>("Raises"))));
  EXPECT_EQ(int{handled}, 5);
  std::signal(SIGUSR1, earlier);
}

}  // namespace
}  // namespace fulmen::test
