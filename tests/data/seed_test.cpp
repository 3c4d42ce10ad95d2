// One seed gives one run.
#include <ATen/CPUGeneratorImpl.h>

#include <atomic>
#include <thread>

#include "support/process.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// Draws from the global generator, from the sample `first_drawn` on.
struct Noise : Dataset {
  explicit Noise(int64_t first) : first_drawn(first) {}
  int64_t size() const override { return 12; }
  Batch load(std::span<const int64_t> rows, uint64_t /*seed*/) const override {
    const std::scoped_lock lock(mutex);
    return {{"g", rows.front() >= first_drawn ? at::rand({1}) : at::ones({1})}};
  }
  int64_t first_drawn;
  mutable std::mutex mutex;
};

class GlobalGenerator : public testing::TestWithParam<int64_t> {
 protected:
  // The weights after a fit with dropout, and the next number that is drawn.
  at::Tensor fit_to(int64_t steps, int64_t prefetch, const RunOptions& run = {}) const {
    seed_everything(1);
    Probe probe(16);
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      // Time for the loader's thread to draw first, if it may.
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      return at::dropout(probe.w * batch["g"], 0.5, /*train=*/true).sum();
    };
    probe.validate = [](const Batch& /*batch*/) {};
    TrainerOptions options = quiet({.max_steps = steps, .val_check_interval = BatchCount(5)});
    options.enable_checkpointing = true;
    options.default_root_dir = root.path();
    const DataLoader loader(std::make_shared<Noise>(GetParam()), {.prefetch = prefetch});
    Trainer(options).fit(probe, loader, loader, run);
    return at::cat({probe.w.detach(), at::rand({1})});
  }

  TempDir root;
};
INSTANTIATE_TEST_SUITE_P(FromSample, GlobalGenerator, testing::Values(0, 3, 5));

TEST_P(GlobalGenerator, InADataSetGivesTheRunThatNoThreadWould) {
  const at::Tensor expected = fit_to(15, 0);
  EXPECT_TRUE(fit_to(15, 2).equal(expected));
  fit_to(7, 2);
  EXPECT_TRUE(fit_to(15, 2, {.ckpt_path = "last"}).equal(expected));
}

TEST(OwnGenerator, InADataSetStillLetsItLoadAhead) {
  struct Seeded : Dataset {
    int64_t size() const override { return 3; }
    Batch load(std::span<const int64_t> /*rows*/, uint64_t seed) const override {
      const Batch batch = {{"g", at::rand({1}, at::detail::createCPUGenerator(seed))}};
      ++loads;
      return batch;
    }
    mutable std::atomic<int> loads = 0;
  };
  const auto dataset = std::make_shared<Seeded>();
  DataLoader loader(dataset);
  loader.next();
  for (int tries = 0; tries < 3000 && dataset->loads < 3; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  EXPECT_EQ(dataset->loads, 3);
}

TEST(ShuffledText, GivesTwoRanksTheSamplesOfOneWithTwiceTheBatch) {
  const auto fit_on = [](const TempDir& root, const char* ranks, const char* batch_size) {
    EXPECT_TRUE(succeeded(Process({"fit",
                                   "--config",
                                   source_path("configs/lstm.yaml"),
                                   "--data.path",
                                   source_path("LICENSE"),
                                   "--data.block_size=8",
                                   "--model.hidden_size=8",
                                   "--model.dropout=0",
                                   "--trainer.precision=32",
                                   "--trainer.max_steps=3",
                                   "--trainer.log_every_n_steps=1",
                                   "--trainer.limit_val_batches=0",
                                   "--trainer.callbacks=[]",
                                   "--trainer.accelerator=cpu",
                                   "--trainer.devices",
                                   ranks,
                                   "--data.batch_size",
                                   batch_size,
                                   "--trainer.default_root_dir",
                                   root.path()})
                              .wait()));
    return column_of(rows_with(root / "version_0/metrics.csv", "grad_norm"), "grad_norm");
  };
  const std::vector<double> alone = fit_on(TempDir(), "1", "4");
  EXPECT_EQ(alone.size(), 3);
  EXPECT_THAT(fit_on(TempDir(), "2", "2"), testing::Pointwise(testing::DoubleNear(1e-6), alone));
}

}  // namespace
}  // namespace fulmen::test
