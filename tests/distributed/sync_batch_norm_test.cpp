// Two ranks must give what one rank gives with twice the batch, where LibTorch's batch norm runs.
#include <torch/nn/modules/batchnorm.h>

#include "support/archives.h"
#include "support/data_files.h"
#include "support/ranks.h"
#include "support/regression.h"

namespace fulmen::test {
namespace {

using Words = std::vector<std::string>;

double largest_difference(const State& a, const State& b) {
  double largest = 0;
  for (const auto& [name, tensor] : a.tensors())
    largest =
        std::max(largest, tensor.to(at::kDouble).dist(b.tensor(name), HUGE_VAL).item<double>());
  return largest;
}

class SyncBatchNorm : public testing::TestWithParam<Words> {};

Words small_resnet() {
  return {"--model=ResNet", "--model.depth=8", "--model.width=2", "--model.in_channels=1"};
}
Words with(Words words, const Words& more) {
  words.insert(words.end(), more.begin(), more.end());
  return words;
}
INSTANTIATE_TEST_SUITE_P(
    Of, SyncBatchNorm,
    testing::Values(small_resnet(), Words{"--model.path", archive_path("norms")},
                    Words{"--model.path", archive_path("norms_decomposed")},
                    with(small_resnet(),
                         {"--trainer.accumulate_grad_batches=2", "--trainer.callbacks+=Recompute",
                          "--trainer.callbacks.modules=layer2.*",
                          "--trainer.callbacks+=StochasticWeightAveraging",
                          "--trainer.callbacks.swa_lrs=0.01",
                          "--trainer.callbacks.swa_epoch_start=1"})));

// Of 25 images in batches of 6, the last leaves one rank without any.
TEST_P(SyncBatchNorm, GivesTwoRanksTheWeightsAndStatisticsOfOne) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("norms"));
  seed_everything(0);
  write_tensors(
      folder / "rows.safetensors",
      {{"x", at::randn({25, 1, 12, 12}) + at::arange(25).remainder(2).view({-1, 1, 1, 1})},
       {"y", at::randint(3, {25}, at::kLong)}});
  const Words words = with(
      {"fit", "--config", config, "--trainer.default_root_dir", folder.path(), "--optimizer=SGD",
       "--optimizer.lr=0.05", "--trainer.max_epochs=2", "--trainer.sync_batchnorm=true"},
      GetParam());
  ASSERT_TRUE(succeeded(run(words)));
  ASSERT_TRUE(succeeded(
      Process(two_ranks(with(words, {"--data.batch_size=3"})), "export OMP_NUM_THREADS=1").wait()));
  EXPECT_LT(largest_difference(read_safetensors(last_of(folder, 0)).part("model"),
                               read_safetensors(last_of(folder, 1)).part("model")),
            2e-4);
}

class SyncBatchNormOnRanks : public OnRanks {
 protected:
  // The loss of a row counts `w` times. The batches' weights are far apart, and some are 0.
  struct Weighted : Regression {
    Loss training_step(const Batch& batch, int64_t index) override {
      if (index == passes_over) return {};
      const at::Tensor errors = (second(norm(first(batch["x"])).tanh()) - batch["y"]).square();
      const auto weight = batch.on_host("w").sum().item<double>();
      return {errors.squeeze(1).mul(batch["w"]).sum() / std::max(weight, 1.0), weight};
    }
    Optimizers configure_optimizers() override {
      return std::make_unique<SGD>(parameters(), SGDOptions{.lr = 0.01});
    }
    torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(33));
    int64_t passes_over = -1;
  };

  static State fitted(Weighted& model, const std::string& precision) {
    Batch rows = regression_rows(0, 24);
    rows.set("w", at::tensor(
                      {1, 900, 0, 2, 0, 0, 5, 0, 0, 0, 0, 0, 3, 0, 700, 0, 1, 1, 1, 1, 0, 4, 0, 9},
                      at::kFloat));
    TrainerOptions options{.precision = precision, .accumulate_grad_batches = 2};
    options.amp.loss_scale = precision == "16-mixed" ? 64 : 1;
    options.sync_batchnorm = true;
    fit(model, DataLoader(rows, {.batch_size = is_rank() ? 2 : 4}), options);
    State all;
    all.set_tensor("weights", model.flat_weights());
    all.set_tensor("variance", model.norm->running_var);
    return all;
  }
};

TEST_F(SyncBatchNormOnRanks, WeighsEachRanksLossAsOneRankWould) {
  const bool in_job = is_rank_of(2);
  for (const auto& [precision, tolerance] :
       {std::pair("32-true", 1e-5), std::pair("16-mixed", 2e-3)}) {
    Weighted model;
    const State state = fitted(model, precision);
    if (!in_job) {
      EXPECT_LT(largest_difference(state, read_safetensors(folder() / precision)), tolerance);
    } else if (rank() == 1) {
      write_safetensors(folder() / precision, state);
    }
  }
}

TEST_F(SyncBatchNormOnRanks, ARankThatLeavesOutTheLayerEndsTheJob) {
  if (!is_rank_of(2)) return;
  Weighted model;
  model.passes_over = rank() == 1 ? 1 : -1;
  EXPECT_THAT(error_of([&] { fitted(model, "32-true"); }), HasSubstr("pass of a batch norm"));
}

}  // namespace
}  // namespace fulmen::test
