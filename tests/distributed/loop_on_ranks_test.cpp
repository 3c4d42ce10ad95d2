#include <fulmen/core/formats/safetensors.h>

#include "support/data_files.h"
#include "support/ranks.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<double> listed(const at::Tensor& tensor) {
  const at::Tensor values = tensor.to(at::kCPU, at::kDouble).contiguous();
  return {values.const_data_ptr<double>(), values.const_data_ptr<double>() + values.numel()};
}

class LoopOnRanks : public OnRanks {
 protected:
  TrainerOptions writing(TrainerOptions options) const {
    options.enable_progress_bar = options.enable_model_summary = false;
    options.default_root_dir = folder();
    options.log_every_n_steps = 1;
    return options;
  }

  Probe probe;
  std::shared_ptr<Spy> spy = std::make_shared<Spy>();
};

TEST_F(LoopOnRanks, UnshuffledARankTakesEveryNthRow) {
  if (!is_rank_of(2)) return;
  std::vector<std::vector<double>> seen;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    seen.push_back(listed(batch["g"]));
    return Loss(probe.w.sum());
  };
  fit(probe, gradients_of({0, 1, 2, 3, 4}, 2), {});
  const std::vector<std::vector<double>> wanted[] = {{{0, 2}, {4}}, {{1, 3}}};
  EXPECT_EQ(seen, wanted[rank()]);
}

TEST_F(LoopOnRanks, ShuffledEachEpochHasAnOrderOfItsOwnAndEachSampleOnce) {
  if (!is_rank_of(3)) return;
  // Even where the ranks' seeds differ.
  seed_everything(rank());
  std::vector<at::Tensor> own;
  std::set<std::vector<double>> orders;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    own.push_back(batch["g"]);
    return Loss(probe.w.sum());
  };
  spy->epoch_end = [&](Context& context) {
    const at::Tensor all = context.all_gather(at::cat(std::exchange(own, {})));
    EXPECT_EQ(listed(std::get<0>(all.sort())), listed(at::arange(25)));
    orders.insert(listed(all));
  };
  fit(probe, DataLoader({{"g", at::arange(25)}}, {.batch_size = 2, .shuffle = true}),
      {.max_epochs = 3}, spy);
  EXPECT_EQ(orders.size(), 3);
}

TEST_F(LoopOnRanks, RanksDrawRandomNumbersOfTheirOwn) {
  if (!is_rank_of(2)) return;
  seed_everything(1);
  spy->batch_end = [](Context& context) {
    const std::vector<double> drawn = listed(context.all_gather(at::rand({})));
    EXPECT_NE(drawn.at(0), drawn.at(1));
    EXPECT_FLOAT_EQ(
        context.all_reduce(at::tensor(context.global_rank() + 1), Reduce::mean).item<float>(), 1.5);
  };
  fit(probe, gradients_of({1, 1}), {}, spy);
  EXPECT_EQ(spy->outcomes.size(), 1);
}

TEST_F(LoopOnRanks, MetricsCountEachSampleOnceAndOnlyRankZeroWrites) {
  if (is_rank_of(3)) {
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      probe.log("g", batch["g"].mean());
      if (rank() == 2) probe.log("on_one_rank", 7);
      return Loss(probe.w.sum());
    };
    probe.validate = [&](const Batch& batch) {
      probe.log("mean", batch["g"].mean());
      probe.log("sum", batch["g"].sum(), {.reduce = Reduce::sum});
      probe.log("max", batch["g"].max(), {.reduce = Reduce::max});
    };
    for (int run = 0; run < 2; ++run) {
      Trainer trainer(writing({.max_epochs = 1}));
      const Metrics metrics = trainer.fit(probe, gradients_of({1, 2, 3, 4, 5, 9, 1, 2, 3, 10}, 2),
                                          gradients_of({1, 2, 3, 4, 5, 20, 7}, 2));
      EXPECT_NEAR(metrics.at("mean"), 6, 1e-12);
      EXPECT_TRUE(fs::exists(trainer.run_dir().value() / "checkpoints/last.safetensors"));
    }
  }
  if (is_rank()) return;
  EXPECT_FALSE(fs::exists(folder() / "version_2"));
  for (const char* version : {"version_0", "version_1"}) {
    const fs::path csv = folder() / version / "metrics.csv";
    EXPECT_THAT(column_of(rows_with(csv, "g"), "g"), ElementsAre(4, 4));
    EXPECT_THAT(column_of(rows_with(csv, "g"), "on_one_rank"), ElementsAre(7, 7));
    EXPECT_THAT(column_of(rows_with(csv, "sum"), "sum"), ElementsAre(42));
    EXPECT_THAT(column_of(rows_with(csv, "sum"), "max"), ElementsAre(20));
  }
}

TEST_F(LoopOnRanks, ARunThatWritesNothingLeavesNoFolder) {
  if (is_rank_of(2)) {
    Trainer trainer(quiet({.default_root_dir = folder() / "runs"}));
    trainer.fit(probe, gradients_of({1, 1}));
    EXPECT_FALSE(trainer.run_dir());
  }
  EXPECT_TRUE(fs::is_empty(folder()));
}

TEST_F(LoopOnRanks, AStopThatOneRankAsksForEndsAllAtTheSameStep) {
  if (!is_rank_of(2)) return;
  spy->batch_end = [](Context& context) {
    if (context.global_rank() == 1 && context.global_step() == 2) context.request_stop();
  };
  fit(probe, gradients_of(std::vector<double>(20, 1)), {}, spy);
  EXPECT_EQ(spy->outcomes.size(), 2);
}

TEST_F(LoopOnRanks, EarlyStoppingAndCheckpointsGoByTheReducedMetric) {
  if (!is_rank_of(2)) return;
  // By itself, rank 0 would go on for ever and rank 1 would stop at once.
  const std::vector<double> losses[] = {{9, 5, 4, 3, 2}, {1, 2, 9, 9, 9}};
  probe.validate = [&](const Batch& /*batch*/) {
    probe.log("val_loss", losses[rank()].at(probe.context().current_epoch()));
  };
  const auto best =
      std::make_shared<ModelCheckpoint>(ModelCheckpointOptions{.monitor = "val_loss"});
  const auto stopping =
      std::make_shared<EarlyStopping>(EarlyStoppingOptions{.monitor = "val_loss", .patience = 1});
  const auto timed = std::make_shared<ModelCheckpoint>(
      ModelCheckpointOptions{.filename = "timed", .train_time_interval = Duration(rank() * 1000)});
  Trainer(writing({.max_epochs = 5, .callbacks = {stopping, best, timed, spy}}))
      .fit(probe, gradients_of({1, 1}), gradients_of({1, 1}));
  EXPECT_EQ(spy->outcomes.size(), 3);
  EXPECT_EQ(best->best_model_score(), 3.5);
  EXPECT_EQ(read_safetensors(best->best_model_path().value()).number("model.w"), -2);
}

TEST_F(LoopOnRanks, AHookAfterABatchSeesTheReducedValue) {
  if (!is_rank_of(2)) return;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    probe.log("g", batch["g"].mean());
    return Loss(probe.w.sum());
  };
  std::vector<double> seen;
  spy->batch_end = [&](Context& context) { seen.push_back(context.metrics().at("g")); };
  fit(probe, gradients_of({1, 3, 5, 9}), {}, spy);
  EXPECT_THAT(seen, ElementsAre(2, 7));
}

TEST_F(LoopOnRanks, ASignalToOneRankSavesAndStopsAll) {
  if (!is_rank_of(2)) return;
  spy->batch_end = [](Context& context) {
    if (context.global_rank() == 1 && context.global_step() == 2) std::raise(SIGTERM);
  };
  Trainer trainer(writing({.max_epochs = 1, .accumulate_grad_batches = 2, .callbacks = {spy}}));
  EXPECT_THAT([&] { trainer.fit(probe, gradients_of(std::vector<double>(40, 1))); },
              testing::ThrowsMessage<Interrupted>(HasSubstr("SIGTERM at step 2")));
  EXPECT_EQ(read_safetensors(folder() / "version_0/checkpoints/last.safetensors").number("model.w"),
            -2);
}

TEST_F(LoopOnRanks, EveryRankGetsAllPredictionsInOrder) {
  if (!is_rank_of(2)) return;
  struct Echo : Probe {
    Batch predict_step(const Batch& batch, int64_t /*index*/) override {
      return {{"z", batch["g"]}, {"a", batch["g"].sum()}};
    }
  } echo;
  const std::vector<Batch> all = Trainer(quiet()).predict(echo, gradients_of({1, 2, 3, 4, 5}, 2));
  ASSERT_EQ(all.size(), 3);
  EXPECT_THAT(listed(at::cat({all[0]["z"], all[1]["z"], all[2]["z"]})), ElementsAre(1, 2, 3, 4, 5));
  EXPECT_EQ(all[1].begin()->first, "z");
}

TEST_F(LoopOnRanks, ACheckpointThatOnlyOneRankAsksForIsAnErrorNotAHang) {
  if (!is_rank_of(2)) return;
  spy->batch_end = [&](Context& context) {
    if (context.is_global_zero())
      context.save_checkpoint(folder() / "alone", /*weights_only=*/false);
  };
  EXPECT_THAT([&] { fit(probe, gradients_of({1, 1}), {}, spy); },
              testing::ThrowsMessage<Error>(HasSubstr("is at 'save_checkpoint'")));
}

TEST_F(LoopOnRanks, DataThatDiffersBetweenRanksIsRefused) {
  if (!is_rank_of(2)) return;
  EXPECT_THAT([&] { fit(probe, gradients_of(std::vector<double>(4 + rank(), 1)), {}); },
              testing::ThrowsMessage<Error>(HasSubstr("Give every rank the whole data set")));
}

// With `noise`, it has randomness, buffers and state of its own that differ between ranks.
struct Drifting : Module {
  explicit Drifting(double amount) : noise(amount) {}
  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    memory.mul_(0.5).add_(batch["g"].mean() * noise);
    seen += batch["g"].sum().item<double>() * noise;
    const at::Tensor target =
        batch["g"].unsqueeze(1) + memory + at::randn({300}) * noise + seen / 100;
    const at::Tensor loss = (w - target).square().mean();
    log("loss", loss, {.on_epoch = true});
    return {loss, batch.size()};
  }
  Optimizers configure_optimizers() override {
    return std::make_unique<SGD>(parameters(), SGDOptions{.lr = 10, .momentum = 0.9});
  }
  State state_dict() const override {
    State state;
    state.set_number("seen", seen);
    return state;
  }
  void load_state_dict(const State& state) override { seen = state.number("seen"); }

  double noise;
  double seen = 0;
  at::Tensor w = register_parameter("w", at::zeros({300}));
  at::Tensor memory = register_buffer("memory", at::zeros({1}));
};

class ResumeOnRanks : public LoopOnRanks {
 protected:
  // Saves after each batch, and returns the last checkpoint.
  State train(double noise, int64_t batch_size, const std::optional<std::string>& from) {
    seed_everything(3);
    Drifting module(noise);
    spy->batch_end = [&, batches = 0](Context& context) mutable {
      if (!from)
        context.save_checkpoint(folder() / std::to_string(++batches), /*weights_only=*/false);
    };
    Trainer trainer(writing({.precision = "16-mixed",
                             .max_epochs = 2,
                             .accumulate_grad_batches = 3,
                             .callbacks = {spy}}));
    RunOptions run;
    if (from) run.ckpt_path = folder() / *from;
    trainer.fit(
        module,
        DataLoader({{"g", at::linspace(0, 1, 31)}}, {.batch_size = batch_size, .shuffle = true}),
        std::nullopt, run);
    return read_safetensors(trainer.run_dir().value() / "checkpoints/last.safetensors");
  }
};

TEST_F(ResumeOnRanks, IsExactWithTheSameNumberOfRanksFromAnyBatch) {
  if (!is_rank_of(3)) return;
  const State unbroken = train(0.1, 2, std::nullopt);
  ASSERT_TRUE(unbroken.contains("rank.2.module.seen"));
  for (int batch = 1; batch <= 11; ++batch) {
    EXPECT_THAT(differences(unbroken, train(0.1, 2, std::to_string(batch))), testing::IsEmpty())
        << "after batch " << batch;
  }
}

TEST_F(ResumeOnRanks, GoesOnWithAnotherNumberOfRanksEvenInsideAWindow) {
  if (is_rank_of(3)) train(0, 2, std::nullopt);
  const bool in_job_of_two = is_rank_of(2);
  if (is_rank() && !in_job_of_two) return;
  const State unbroken = read_safetensors(folder() / "version_0/checkpoints/last.safetensors");
  for (const char* batch : {"2", "3", "10"}) {
    const State resumed = train(0, in_job_of_two ? 3 : 6, batch);
    EXPECT_TRUE(at::allclose(resumed.tensor("model.w"), unbroken.tensor("model.w"), 1e-5)) << batch;
    EXPECT_NEAR(resumed.number("metrics.latest.loss_epoch"),
                unbroken.number("metrics.latest.loss_epoch"), 1e-6);
  }
}

}  // namespace
}  // namespace fulmen::test
