// The trainer's parts work without a Trainer.
#include <fulmen/trainer/loops/fit_loop.h>

#include "support/training.h"

namespace fulmen::detail {
namespace {

using testing::ElementsAre;

TEST(Stopping, LetsARequestWaitForTheWindowAndTheMinimum) {
  Progress progress{.global_step = 1, .stop_requested = true};
  const Stopping stopping({.max_epochs = 3, .min_steps = 2}, progress);
  EXPECT_FALSE(stopping.is_done());
  progress.global_step = 2;
  EXPECT_TRUE(stopping.is_early());
  progress.has_gradients = true;
  EXPECT_FALSE(stopping.is_done());
  progress.epoch = 3;
  EXPECT_TRUE(stopping.is_done());
  EXPECT_FALSE(stopping.is_now());
}

// Writes down what the loop asks of it.
struct NotedTraining final : BatchTraining {
  Loss run_batch(const BatchItem& item, const Place& /*place*/) override {
    calls.push_back("batch " + std::to_string(item.index));
    return {};
  }
  bool step() override { return true; }
  void end_step(int64_t number) override { calls.push_back("step " + std::to_string(number)); }
  bool has_gradients() const override { return false; }
  bool is_inside_window() const override { return false; }

  std::vector<std::string> calls;
};

struct ThreeBatches final : DataModule {
  std::optional<DataLoader> train_dataloader() override { return test::gradients_of({1, 2, 3}); }
};

class PartsAlone : public testing::Test {
 protected:
  PartsAlone() { model.attach(module); }

  test::TempDir root;
  test::Probe module;
  ThreeBatches data;
  std::vector<std::shared_ptr<Callback>> no_callbacks;
  TrainerOptions options{
      .max_epochs = 2, .accumulate_grad_batches = 2, .default_root_dir = root.path()};
  Group& group = Group::alone();
  Progress progress;

  ErrorContext errors{group};
  ManagedModel model;
  OrderGuard guard{model, errors};
  PrecisionPlugin plugin;
  PluginConnector precision{plugin, model, guard, errors};
  StrategyConnector strategy{nullptr, group, model, guard};
  Window window{model, precision, strategy, guard};

  RunOutput output{options, group};
  Backlog backlog{/*runs_ahead=*/false};
  MetricLog log{output, group, c10::kCPU, backlog, progress, window};
  RankSync sync{group, log, backlog, progress, precision, /*handles_signals=*/false};
  Dispatcher hooks{module, no_callbacks, errors, guard, sync};

  UserState users{module, data, no_callbacks, hooks};
  FrozenWeights frozen;
  StateCollector collector{users, precision, strategy, guard, frozen, group, {.root = root.path()}};
  Checkpointer checkpointer{collector, sync, output, /*keeps_last=*/true};
  Boundary boundary{checkpointer, sync, progress, /*save_last_every_n_epochs=*/1};
};

TEST_F(PartsAlone, ACheckpointThatIsAskedForInABatchWaitsForItsEnd) {
  boundary.in_batch();
  boundary.request(root / "asked.safetensors", /*weights_only=*/false);
  module.w.detach().fill_(5);
  boundary.before_closing_hooks();
  EXPECT_FALSE(std::filesystem::exists(root / "asked.safetensors"));
  boundary.after_closing_hooks();
  EXPECT_EQ(read_weights(root / "asked.safetensors").tensor("w").item<double>(), 5);
  EXPECT_TRUE(checkpointer.last_is_behind());
}

TEST_F(PartsAlone, TheLoopStepsAtTheEndOfEachWindowAndEpoch) {
  const ReaderFactory readers({c10::kCPU, &group}, errors);
  FitPlan plan(options, data, readers, hooks, {}, nullptr);
  Stopping stopping(plan.limits, progress);
  ModuleRunner runner(module, c10::kCPU, hooks, precision, nullptr);
  EvaluationLoop evaluation(Stage::fit, runner, hooks, sync, log, backlog);
  ModuleFlags flags(module);
  FitValidation validation(plan, progress, evaluation, boundary, flags, strategy, group);
  Optimization optimization(module, {}, plan, {}, model, strategy, hooks);
  LoopMetrics metrics;
  log.loop = &metrics;
  StepLog step_log(log, backlog, /*every_n_steps=*/0);
  NotedTraining training;
  FitLoop loop(progress, plan, stopping, runner, training, validation, optimization, hooks, sync,
               log, metrics, step_log, boundary);

  EXPECT_TRUE(loop.run());
  EXPECT_THAT(training.calls, ElementsAre("batch 0", "batch 1", "step 0", "batch 2", "step 1",
                                          "batch 0", "batch 1", "step 2", "batch 2", "step 3"));
  EXPECT_TRUE(std::filesystem::exists(checkpointer.last_path().value()));
}

}  // namespace
}  // namespace fulmen::detail
