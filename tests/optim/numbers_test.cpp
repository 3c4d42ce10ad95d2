#include <fulmen/core/formats/safetensors.h>
#include <nlohmann/json.hpp>
#include <torch/serialize.h>

#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using Json = nlohmann::json;

Json reference(const std::string& name) {
  return Json::parse(read_text(source_path("tests/reference/" + name)));
}

// The twin of the problem in reference/make_optimizer_steps.py.
struct Sines : Probe {
  Sines() : Probe(3) { w.data().copy_(at::tensor(problem["start"].get<std::vector<double>>())); }
  Loss training_step(const Batch& /*batch*/, int64_t /*index*/) override { return w.sin().sum(); }
  void validation_step(const Batch& /*batch*/, int64_t /*index*/) override {
    log("val_loss", problem["val_loss"].at(context().current_epoch()).get<double>());
  }

  Json problem = reference("optimizer_steps.json");
};

struct OneBatch : DataModule {
  std::optional<DataLoader> train_dataloader() override { return gradients_of({0}); }
  std::optional<DataLoader> val_dataloader() override { return gradients_of({0}); }
};

void expect_as_pytorch(Json config, const Json& expected) {
  SCOPED_TRACE(config.dump());
  config.update({{"model", "Sines"},
                 {"data", "OneBatch"},
                 {"trainer", {{"max_epochs", 12}, {"log_every_n_steps", 1}}}});
  const TempDir folder;
  ASSERT_TRUE(succeeded(run_in(folder, "fit", folder.write("run.yaml", config.dump()), {},
                               App().add<Sines>("Sines").add<OneBatch>("OneBatch"))));
  EXPECT_THAT(column_of(rows_with(folder / "version_0/metrics.csv", "lr"), "lr"),
              testing::Pointwise(DoubleNear(1e-11), expected["lr"].get<std::vector<double>>()));
  if (!expected.contains("weight")) return;
  const at::Tensor weight =
      read_safetensors(folder / "version_0/checkpoints/last.safetensors").tensor("model.w");
  EXPECT_TRUE(
      at::allclose(weight, at::tensor(expected["weight"].get<std::vector<float>>()), 2e-6, 1e-6))
      << weight;
}

TEST(OptimizersAndSchedules, GivePyTorchsNumbers) {
  const Json runs = reference("optimizer_steps.json")["runs"];
  ASSERT_GT(runs.size(), 20);
  for (const Json& run : runs) expect_as_pytorch(run["config"], run);
}

TEST(Schedules, GivePyTorchsRatesPerEpochAndPerStep) {
  const Json schedules = reference("schedules.json");
  ASSERT_EQ(schedules.size(), 9);
  for (const Json& schedule : schedules) {
    for (const char* interval : {"epoch", "step"}) {
      expect_as_pytorch(
          {{"optimizer", {{"class_path", "SGD"}, {"init_args", {{"lr", schedule["base_lr"]}}}}},
           {"lr_scheduler",
            {{"class_path", schedule["class_path"]},
             {"init_args", schedule["init_args"]},
             {"interval", interval}}}},
          schedule);
    }
  }
}

TEST(WarmupCosine, RisesThenFallsToTheEndOfTheRun) {
  const WarmupCosineLR schedule({.warmup_steps = 3, .eta_min = 0.2});
  std::vector<double> rates;
  for (const int64_t count : {0, 2, 3, 8, 13, 99}) {
    rates.push_back(schedule.learning_rate({.count = count, .base_lr = 1, .planned_count = 13}));
  }
  EXPECT_THAT(rates,
              testing::Pointwise(DoubleNear(1e-12), std::vector{0.25, 0.75, 1.0, 0.6, 0.2, 0.2}));
  EXPECT_THAT(error_of([&] { schedule.learning_rate({}); }), HasSubstr("no planned end"));
}

TEST(ParameterGroups, KeepTheirOwnOptionsUnderASchedule) {
  Probe probe;
  const at::Tensor other = probe.register_parameter("other", at::zeros({1}));
  probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return probe.w + other; };
  probe.optimizers = [&] {
    auto sgd = std::make_unique<SGD>(std::vector{probe.w}, SGDOptions{.lr = 1});
    sgd->add_group({other}, {.lr = 4, .maximize = true});
    return Optimizers(std::move(sgd), std::make_shared<ExponentialLR>(ExponentialLROptions{0.5}),
                      Interval::step);
  };
  fit(probe, gradients_of({0, 0}), {});
  EXPECT_EQ(probe.w.item<double>(), -1.5);
  EXPECT_EQ(other.item<double>(), 6);
}

TEST(ParameterGroups, OfAConfigHaveTheirOwnOptionsAndLeaveNothingOut) {
  const TempDir root;
  const auto fit_with = [&](const std::string& groups,
                            const std::string& more = "--trainer.max_steps=1") {
    return run_in(
        root, "fit", mlp_config(),
        {"--optimizer=AdamW", "--optimizer.groups=" + groups, more, "--trainer.log_every_n_steps=1",
         "--trainer.callbacks={class_path: LearningRateMonitor, init_args: {log_momentum: true}}"});
  };
  ASSERT_TRUE(succeeded(
      fit_with("[{lr: 0.5}, {parameters: '*.bias', betas: [0.7, 0.9]}]", "--optimizer.lr=0.25")));
  const Row row = rows_with(root / "version_0/metrics.csv", "lr-AdamW/pg1").front();
  EXPECT_THAT((std::vector{row.at("lr-AdamW/pg1"), row.at("lr-AdamW/pg1-momentum"),
                           row.at("lr-AdamW/pg2"), row.at("lr-AdamW/pg2-momentum")}),
              ElementsAre(0.5, 0.9, 0.25, 0.7));
  EXPECT_THAT(read_text(root / "version_0/config.yaml"), HasSubstr("*.bias"));
  EXPECT_THAT(fit_with("[{parameters: '*.bias'}]").err,
              HasSubstr("no group for 'layers.0.weight'"));
  EXPECT_THAT(fit_with("[{parameters: '*.bais'}, {}]").err, HasSubstr("matches no parameter"));
  EXPECT_THAT(fit_with("[{}, {}]").err, HasSubstr("a second group lacks 'parameters'"));
  EXPECT_THAT(fit_with("[{beta: 1}]").err, HasSubstr("Did you mean 'betas'?"));
  EXPECT_THAT(fit_with("[{lr: 1}]", "--optimizer.lr=2").err, HasSubstr("would have no effect"));
}

TEST(ParameterGroups, MayNotShareAParameter) {
  Probe probe;
  probe.optimizers = [&] {
    return std::make_unique<SGD>(std::vector<ParameterGroup>{{{probe.w}}, {{probe.w}}});
  };
  EXPECT_THAT(error_of([&] { fit(probe, gradients_of({1}), {}); }),
              HasSubstr("'w' is in two of the optimizer's groups"));
}

TEST(Optimizer, OfTheUsersOwnClassIsAccepted) {
  struct NoOptions : torch::optim::OptimizerOptions {
    std::unique_ptr<OptimizerOptions> clone() const override {
      return std::make_unique<NoOptions>();
    }
  };
  struct Sign : torch::optim::Optimizer {
    explicit Sign(std::vector<at::Tensor> tensors)
        : Optimizer(std::move(tensors), std::make_unique<NoOptions>()) {}
    at::Tensor step(LossClosure /*closure*/) override {
      for (const at::Tensor& tensor : param_groups()[0].params())
        tensor.data().sub_(tensor.grad().sign());
      return {};
    }
  };
  const TempDir folder;
  Probe probe;
  probe.optimizers = [&] { return std::make_unique<Sign>(probe.parameters()); };
  for (const int64_t epochs : {1, 3}) {
    Trainer({.precision = "16-mixed", .max_epochs = epochs, .default_root_dir = folder.path()})
        .fit(probe, gradients_of({5}), {}, {.ckpt_path = "last"});
  }
  EXPECT_EQ(probe.moved(), 3);
}

TEST(Optimizer, KeepsItsStateThroughTorchSave) {
  const auto step = [](SGD& optimizer, const at::Tensor& weight) {
    weight.mutable_grad() = at::ones({1});
    optimizer.step();
  };
  const at::Tensor weight = at::zeros({1});
  SGD first(std::vector{weight}, {.lr = 1, .momentum = 0.5});
  SGD second(std::vector{weight}, {.lr = 1, .momentum = 0.5});
  step(first, weight);
  std::stringstream stream;
  torch::save(first, stream);
  torch::load(second, stream);
  step(second, weight);
  EXPECT_EQ(weight.item<double>(), -2.5);
}

}  // namespace
}  // namespace fulmen::test
