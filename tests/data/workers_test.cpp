#include <ATen/CPUGeneratorImpl.h>

#include <latch>
#include <thread>

#include "support/regression.h"

namespace fulmen::test {
namespace {

struct Loaded : Dataset {
  using Load = std::function<Batch(std::span<const int64_t>, uint64_t)>;
  explicit Loaded(Load given) : function(std::move(given)) {}
  int64_t size() const override { return 23; }
  Batch load(std::span<const int64_t> rows, uint64_t seed) const override {
    return function(rows, seed);
  }
  std::string source() const override { return "shelf"; }
  Load function;
};

// The parameter says whether the data set draws from LibTorch's global generator.
class Workers : public testing::TestWithParam<bool> {
 protected:
  at::Tensor fit_to(int64_t steps, DataLoaderOptions options, const RunOptions& run = {}) const {
    const auto noisy = [](std::span<const int64_t> rows, uint64_t seed) {
      // Later batches are often ready first.
      std::this_thread::sleep_for(std::chrono::microseconds(seed % 3000));
      const Batch batch = TensorDataset(regression_rows(0, 23)).load(rows, seed);
      const auto own =
          GetParam() ? std::nullopt : std::optional(at::detail::createCPUGenerator(seed));
      return Batch{{"x", batch["x"] + at::rand(batch["x"].sizes(), own)}, {"y", batch["y"]}};
    };
    Regression model(/*dropout_rate=*/0.3);
    options.batch_size = 3;
    options.shuffle = true;
    const DataLoader loader(std::make_shared<Loaded>(noisy), options);
    Trainer(saving_in(root.path(), {.max_steps = steps, .val_check_interval = BatchCount(5)}))
        .fit(model, loader, loader, run);
    return model.flat_weights();
  }

  TempDir root;
};
INSTANTIATE_TEST_SUITE_P(DrawsGlobally, Workers, testing::Bool());

TEST_P(Workers, OfAnyNumberGiveTheBitsOfARunWithoutThreads) {
  const at::Tensor expected = fit_to(20, {.prefetch = 0});
  for (const int64_t workers : {0, 1, 2, 5, 40})
    EXPECT_TRUE(fit_to(20, {.num_workers = workers}).equal(expected)) << workers;
}

TEST_P(Workers, ResumeExactlyInAnotherNumber) {
  const at::Tensor expected = fit_to(20, {.prefetch = 0});
  fit_to(11, {.num_workers = 4});
  EXPECT_TRUE(fit_to(20, {.num_workers = 2}, {.ckpt_path = "last"}).equal(expected));
}

TEST(SeveralWorkers, LoadSideBySide) {
  std::latch together(3);
  std::atomic<int> met = 0;
  const auto meet = [&](std::span<const int64_t> rows, uint64_t /*seed*/) {
    if (rows[0] >= 1 && rows[0] <= 3) {
      together.count_down();
      for (int tries = 0; tries < 1000 && !together.try_wait(); ++tries)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      met += together.try_wait() ? 1 : 0;
    }
    return Batch{{"x", at::full({1}, rows[0])}};
  };
  DataLoader loader(std::make_shared<Loaded>(meet), {.num_workers = 3});
  for (int64_t row = 0; row < 23; ++row) EXPECT_EQ(loader.next().value()["x"].item<int64_t>(), row);
  EXPECT_EQ(met, 3);
}

DataLoader failing_at_13(int64_t workers) {
  const auto load = [](std::span<const int64_t> rows, uint64_t /*seed*/) {
    if (std::ranges::count(rows, 13) > 0) throw std::out_of_range("no such label");
    return Batch{{"g", at::ones({std::ssize(rows)})}};
  };
  return DataLoader(std::make_shared<Loaded>(load), {.batch_size = 4, .num_workers = workers});
}

TEST(SeveralWorkers, NameTheSampleThatFailsAfterTheBatchesBeforeIt) {
  Probe probe;
  EXPECT_THAT(error_of([&] { fit(probe, failing_at_13(3), {}); }),
              HasSubstr("could not load sample 13 of shelf: no such label"));
  EXPECT_EQ(probe.moved(), 3);
}

TEST(NoWorkers, NameTheSampleAndKeepTheTypeOfTheException) {
  DataLoader loader = failing_at_13(0);
  loader.seek(0, 3);
  EXPECT_THAT(stderr_of([&] { EXPECT_THROW(loader.next(), std::out_of_range); }),
              HasSubstr("could not load sample 13 of shelf"));
}

}  // namespace
}  // namespace fulmen::test
