#include <fulmen/callbacks/device_stats_monitor.h>
#include <fulmen/callbacks/gradient_monitor.h>
#include <fulmen/callbacks/throughput_monitor.h>

#include "support/training.h"

namespace fulmen::test {
namespace {

using testing::Each;

class Monitors : public testing::Test {
 protected:
  void fit_logging(Module& module, const DataLoader& loader, TrainerOptions options,
                   const std::optional<DataLoader>& val = {}) {
    options = quiet(std::move(options));
    options.logger = true;
    options.default_root_dir = folder.path();
    Trainer(options).fit(module, loader, val);
  }
  std::vector<double> logged(const std::string& name, const std::string& column = "") const {
    return column_of(rows_with(folder / "version_0/metrics.csv", name),
                     column.empty() ? name : column);
  }

  TempDir folder;
  Probe probe{4};
};

TEST_F(Monitors, GradientMonitorPlacesEachLayerInFloat16sRange) {
  const at::Tensor gradient = at::tensor({2.0, 0.0, 0x1p-35, 0x1p-34}, at::kFloat);
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) {
    return Loss((gradient.to(probe.w.device()) * probe.w).sum());
  };
  fit_logging(probe, gradients_of({1, 1, 1, 1}),
              {.precision = "16-mixed",
               .amp = {.init_scale = 1024},
               .gradient_clip_val = 0.1,
               .log_every_n_steps = 2,
               .callbacks = {std::make_shared<GradientMonitor>()}});
  EXPECT_THAT(logged("gradients/w/norm", "step"), ElementsAre(1, 3));
  EXPECT_THAT(logged("gradients/w/norm"), Each(2));
  EXPECT_THAT(logged("gradients/w/zeros"), Each(0.25));
  EXPECT_THAT(logged("gradients/w/underflow"), Each(0.25));
  EXPECT_THAT(logged("gradients/w/headroom"), Each(DoubleNear(std::log2(65504.0 / 2048), 1e-9)));
  // LibTorch's own conversion agrees.
  EXPECT_EQ(gradient.mul(1024).to(at::kHalf).count_nonzero().item<int>(), 2);
}

// The layers are used in another order than they are registered in. The gradient stops being finite
// between "out" and "middle".
template <class Base>
struct Chain : Base {
  at::Tensor loss(const Batch& batch) const {
    const at::Tensor hidden = (in * 2) * middle;
    const at::Tensor spoiled = hidden * 1;
    spoiled.register_hook(
        [factor = batch["g"]](const at::Tensor& gradient) { return gradient * factor; });
    return (spoiled * out).sum();
  }
  Optimizers configure_optimizers() override { return std::make_unique<SGD>(this->parameters()); }

  at::Tensor out = this->register_parameter("out", at::ones({1}));
  at::Tensor middle = this->register_parameter("middle", at::ones({1}));
  at::Tensor in = this->register_parameter("in", at::ones({1}));
};

TEST_F(Monitors, GradientMonitorNamesWhereAnOverflowBeganAtAnyStep) {
  struct Automatic : Chain<Module> {
    Loss training_step(const Batch& batch, int64_t /*index*/) override { return loss(batch); }
  } chain;
  fit_logging(chain, gradients_of({1, INFINITY, 1, kNan}),
              {.precision = "O2",
               .amp = {.init_scale = 8},
               .callbacks = {std::make_shared<GradientMonitor>()}});
  EXPECT_THAT(logged("gradients/middle/overflowed_first", "step"), ElementsAre(1, 3));
  EXPECT_THAT(read_text(folder / "version_0/skipped_steps.csv"),
              testing::StartsWith("step,optimizer,outcome,loss_scale,reason\n"
                                  "1,0,non_finite,8,the gradient of 'middle' is not finite\n3,0,"));
}

TEST_F(Monitors, GradientMonitorDoesSoUnderManualOptimizationToo) {
  struct ByHand : Chain<ManualModule> {
    void manual_step(const Batch& batch, int64_t /*index*/,
                     ManualOptimization& optimization) override {
      optimization.manual_backward(loss(batch));
      optimization.step();
    }
  } chain;
  fit_logging(chain, gradients_of({1, INFINITY, 1}),
              {.precision = "16-mixed",
               .log_every_n_steps = 1,
               .callbacks = {std::make_shared<GradientMonitor>()}});
  EXPECT_THAT(logged("gradients/middle/overflowed_first", "step"), ElementsAre(1));
  EXPECT_THAT(logged("gradients/in/norm", "step"), ElementsAre(0, 2));
}

TEST_F(Monitors, ThroughputMonitorCountsEveryBatchAndGivesRatesThatFit) {
  const DataLoader tokens({{"x", at::zeros({11, 5}, at::kLong)}, {"g", at::ones({11})}},
                          {.batch_size = 2});
  fit_logging(probe, tokens,
              {.accumulate_grad_batches = 2,
               .log_every_n_steps = 1,
               .callbacks = {std::make_shared<ThroughputMonitor>(
                   ThroughputMonitorOptions{.flops_per_batch = 8, .available_flops = 4})}},
              gradients_of({1, 1, 1}));
  EXPECT_THAT(logged("train/samples", "step"), ElementsAre(0, 1, 2));
  EXPECT_THAT(logged("train/samples"), ElementsAre(4, 8, 11));
  EXPECT_THAT(logged("train/lengths"), ElementsAre(20, 40, 55));
  EXPECT_THAT(logged("validate/batches"), ElementsAre(3));
  const double seconds = logged("train/time").back();
  EXPECT_DOUBLE_EQ(logged("train/device/items_per_sec").back(), 55 / seconds);
  EXPECT_DOUBLE_EQ(logged("train/device/mfu").back(), 6 * 8 / seconds / 4);
}

TEST_F(Monitors, DeviceStatsMonitorLogsPercentagesAtTheTrainersPace) {
  fit_logging(probe, gradients_of({1, 1, 1, 1, 1}),
              {.log_every_n_steps = 2, .callbacks = {std::make_shared<DeviceStatsMonitor>()}});
  for (const std::string hook : {"on_train_batch_start", "on_train_batch_end"}) {
    const std::string name = "DeviceStatsMonitor." + hook;
    EXPECT_THAT(logged(name + "/cpu_percent", "step"), ElementsAre(1, 3));
    EXPECT_THAT(logged(name + "/cpu_percent"), Each(DoubleNear(50, 50)));
    EXPECT_THAT(logged(name + "/cpu_vm_percent"), Each(DoubleNear(50, 49.99)));
  }
}

}  // namespace
}  // namespace fulmen::test
