#include <fulmen/callbacks/spike_detection.h>
#include <fulmen/callbacks/stochastic_weight_averaging.h>
#include <fulmen/callbacks/timer.h>
#include <torch/nn/modules/batchnorm.h>

#include "support/data_files.h"
#include "support/ranks.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

class CallbacksOnRanks : public OnRanks {};

TEST_F(CallbacksOnRanks, AllTogetherGiveOneRanksWeightsAndResumeBitForBit) {
  const TempDir inputs;
  const fs::path callbacks = inputs.write("callbacks.yaml", R"(seed_everything: 1
trainer:
  max_epochs: 4
  max_steps: -1
  limit_train_batches: 5
  log_every_n_steps: 1
  callbacks:
    - {class_path: BackboneFinetuning, init_args: {backbone: layers.0, unfreeze_backbone_at_epoch: 1}}
    - {class_path: GradientAccumulationScheduler, init_args: {scheduling: {1: 2}}}
    - {class_path: StochasticWeightAveraging, init_args: {swa_lrs: 0.05, swa_epoch_start: 3}}
    - {class_path: Timer, init_args: {duration: "01:00:00:00"}}
    - SpikeDetection
    - GradientMonitor
    - ThroughputMonitor
    - DeviceStatsMonitor
    - LambdaCallback
)");
  const auto fit_in = [&](const TempDir& root, int ranks, const std::string& steps) {
    return Process({"fit", "--config", mlp_config(), "--config", callbacks, "--ckpt_path=last",
                    "--trainer.default_root_dir", root.path(), "--trainer.max_steps", steps,
                    "--trainer.devices", std::to_string(ranks), "--data.batch_size",
                    std::to_string(16 / ranks)})
        .wait();
  };
  const TempDir alone;
  const TempDir together;
  const TempDir broken;
  ASSERT_TRUE(succeeded(fit_in(alone, 1, "-1")));
  ASSERT_TRUE(succeeded(fit_in(together, 2, "-1")));
  for (const char* steps : {"9", "-1"}) ASSERT_TRUE(succeeded(fit_in(broken, 2, steps)));
  const State weights = read_weights(last_of(together));
  const State wanted = read_weights(last_of(alone));
  for (const auto& [name, tensor] : wanted.tensors())
    EXPECT_TRUE(at::allclose(weights.tensor(name), tensor, 1e-4, 1e-6)) << name;
  EXPECT_THAT(
      differences(read_safetensors(last_of(together)), read_safetensors(last_of(broken, 1))),
      IsEmpty());
  EXPECT_FALSE(rows_with(together / "version_0/metrics.csv", "train/samples_per_sec").empty());
}

TEST_F(CallbacksOnRanks, ASpikeOnOneEndsAll) {
  if (!is_rank_of(2)) {
    EXPECT_EQ(read_text(folder() / "skip_batches.json"), "[1, 2]\n");
    return;
  }
  Probe probe;
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return Loss((batch["g"] + 0 * probe.w).sum());
  };
  EXPECT_THAT(
      error_of<TrainingSpikeException>([&] {
        fit(probe, gradients_of({1, 1, 1, 1, 1, 9, 1, 1}),
            {.default_root_dir = folder(), .callbacks = {std::make_shared<SpikeDetection>()}});
      }),
      HasSubstr(rank() == 1 ? "batch 2 of epoch 0: the loss is 9"
                            : "batch 2 of epoch 0: another rank's"));
}

TEST_F(CallbacksOnRanks, OneRanksTimerStopsAll) {
  if (!is_rank_of(2)) return;
  Probe probe;
  const auto timer = made<Timer>({.duration = Duration(rank() == 1 ? 1e-9 : 1e9)});
  fit(probe, gradients_of({1, 1, 1, 1, 1, 1}), {.callbacks = {timer}});
  EXPECT_EQ(probe.moved(), 1);
}

TEST_F(CallbacksOnRanks, SwaTakesBatchNormsStatisticsFromAll) {
  if (!is_rank_of(2)) return;
  Probe probe;
  auto norm = probe.register_module("norm", torch::nn::BatchNorm1d(1));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    norm->forward(batch["g"].view({-1, 1}));
    return Loss(probe.w.sum());
  };
  fit(probe, gradients_of({1, 10, 3, 30}, 2),
      {.max_epochs = 2,
       .callbacks = {made<StochasticWeightAveraging>({.swa_lrs = {1}, .swa_epoch_start = 1})}});
  EXPECT_FLOAT_EQ(norm->running_mean.item<float>(), 11);
}

}  // namespace
}  // namespace fulmen::test
