// The step that a GPU takes, on the simulator or on a card.
#include <fulmen/callbacks/adaptive_clipping.h>
#include <fulmen/callbacks/ema_weight_averaging.h>
#include <fulmen/callbacks/gradient_monitor.h>
#include <fulmen/callbacks/learning_rate_monitor.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/models/gpt.h>
#include <fulmen/models/lstm.h>
#include <fulmen/optim/adagrad.h>
#include <fulmen/optim/muon.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/utils/clip_grad.h>

#include "support/data_files.h"
#include "support/optimizers.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// Keeps rows, and tells when they come.
struct RowKeeper : Logger {
  void log_metrics(const Metrics& metrics, int64_t step) override {
    rows.push_back(metrics);
    if (on_row) on_row(step);
  }
  std::vector<Metrics> rows;
  std::function<void(int64_t)> on_row;
};

// Its gradients are `slopes` times the batch, and its last weight gets one only now and then.
struct AwkwardSlopes : Module {
  AwkwardSlopes() {
    for (const at::Tensor& weight : awkward_tensors(0))
      register_parameter(std::to_string(parameters().size()), weight);
  }
  Loss training_step(const Batch& batch, int64_t index) override {
    const Tensors weights = parameters();
    at::Tensor loss = at::zeros({}, batch["g"].device());
    for (size_t at = 0; at + index % 2 < weights.size(); ++at)
      loss =
          loss + (weights[at] * slopes[at].to(loss.device())).sum() * batch["g"][0].to(at::kFloat);
    log("g", batch["g"][0]);
    return {loss, index + 1};
  }
  Tensors slopes = awkward_tensors(1);
};

class OnDevice : public testing::TestWithParam<std::string> {
 protected:
  static TrainerOptions on_device(TrainerOptions options = {}) {
    options = quiet(std::move(options));
    options.update_kernels = GetParam();
    return options;
  }
  TrainerOptions keeping_rows(TrainerOptions options) const {
    options.loggers = {keeper};
    options.log_every_n_steps = 1;
    options.default_root_dir = folder.path();
    return options;
  }

  // Trains here and with the CPU's kernels, through overflows in the first step and a later one.
  void expect_as_on_cpu(const TrainerOptions& options, const MakeOptimizer& make,
                        double tolerance) {
    const RunOptions run{
        .optimizer =
            [&](const std::vector<ParameterGroup>& groups) { return make(groups[0].parameters); },
        .lr_scheduler = std::make_shared<ExponentialLR>(ExponentialLROptions{.gamma = 0.5}),
        .interval = Interval::step};
    const DataLoader loader = gradients_of({kNan, 1, 0.5, -1, 0.25, kNan, 2, 1, -0.5});
    AwkwardSlopes wanted;
    AwkwardSlopes actual;
    TrainerOptions on_cpu = keeping_rows(quiet(options));
    on_cpu.accelerator = "cpu";
    Trainer(on_cpu).fit(wanted, loader, std::nullopt, run);
    const std::vector<Metrics> wanted_rows = std::exchange(keeper->rows, {});
    Trainer(keeping_rows(on_device(options))).fit(actual, loader, std::nullopt, run);
    const std::vector<Metrics> rows = std::exchange(keeper->rows, {});
    ASSERT_EQ(rows.size(), wanted_rows.size());
    for (size_t step = 0; step < rows.size(); ++step) {
      for (const auto& [name, value] : wanted_rows[step]) {
        const double margin =
            name.starts_with("grad") && std::isfinite(value) ? std::abs(value) * tolerance : 0;
        EXPECT_THAT(rows[step].at(name), testing::NanSensitiveDoubleNear(value, margin))
            << name << step;
      }
    }
    for (const auto& item : wanted.named_parameters()) {
      EXPECT_TRUE(
          at::allclose(actual.named_parameters()[item.key()], item.value(), tolerance, tolerance))
          << item->sizes();
    }
  }

  TempDir folder;
  std::shared_ptr<RowKeeper> keeper = std::make_shared<RowKeeper>();
  Probe probe;
};

INSTANTIATE_TEST_SUITE_P(With, OnDevice, testing::Values("aten", "cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(OnDevice, EveryRuleGivesTheCpusWeightsRowsAndSchedule) {
  for (const MakeOptimizer& make : every_rule()) {
    expect_as_on_cpu(
        {.precision = "16-mixed", .amp = {.growth_interval = 2}, .gradient_clip_val = 100}, make,
        5e-5);
  }
}

TEST_P(OnDevice, EveryPrecisionAndClipGivesTheCpusResult) {
  for (const std::string& precision : precisions()) {
    SCOPED_TRACE(precision);
    const double tolerance = precision == "bf16-true"                      ? 4e-2
                             : precision == "16-true" || precision == "O3" ? 4e-3
                                                                           : 5e-5;
    for (const char* algorithm : {"norm", "value"}) {
      expect_as_on_cpu({.precision = precision,
                        .amp = {.init_scale = 256, .hysteresis = 2},
                        .accumulate_grad_batches = 2,
                        .gradient_clip_val = 0.5,
                        .gradient_clip_algorithm = algorithm},
                       every_rule().at(3), tolerance);
    }
  }
}

TEST_P(OnDevice, AnOptimizerWithoutKernelsSkipsAStepAsOnTheCpu) {
  for (const char* precision : {"16-mixed", "O2"}) {
    const TrainerOptions options{
        .precision = precision, .amp = {.init_scale = 256}, .gradient_clip_val = 100};
    expect_as_on_cpu(options, maker<Adagrad>({.lr = 0.1, .lr_decay = 0.3}), 5e-5);
    expect_as_on_cpu(options, maker<Muon>({.lr = 0.1}), 4e-3);
  }
}

TEST_P(OnDevice, EveryNormOfAClipGivesTheCpusResult) {
  for (const double norm : {0.5, 1.0, 30.0, HUGE_VAL}) {
    expect_as_on_cpu(
        {.precision = "16-mixed", .gradient_clip_val = 2, .gradient_clip_norm_type = norm},
        every_rule().front(), 5e-5);
  }
}

TEST_P(OnDevice, CallbacksThatReadLateGiveTheCpusWeightsAndRows) {
  const std::vector<std::vector<std::shared_ptr<Callback>>> lists = {
      {made<GradientMonitor>({}), made<AutoClip>({.percentile = 30}),
       made<LearningRateMonitor>({})},
      {made<UnitwiseClip>({}), made<EMAWeightAveraging>({.decay = 0.6, .update_every_n_steps = 2})},
      {made<ZClip>({.z_thresh = 0.5, .warmup_steps = 2}),
       made<EMAWeightAveraging>({.device = "cpu", .decay = 0.6})}};
  for (const auto& callbacks : lists) {
    for (const char* precision : {"16-mixed", "O2"}) {
      expect_as_on_cpu({.precision = precision,
                        .amp = {.init_scale = 256},
                        .gradient_clip_val = 300,
                        .callbacks = callbacks},
                       every_rule().at(1), 5e-5);
    }
  }
}

TEST_P(OnDevice, AHookThatRunsAheadCanNeitherHideAnOverflowNorCauseAStepByOne) {
  struct Ahead : Spy {
    bool runs_ahead() const override { return true; }
  };
  const auto spy = std::make_shared<Ahead>();
  int call = 0;
  spy->before_step = [&](Gradients& gradients) {
    gradients.entries().front().values.fill_(++call == 3 ? NAN : 1);
    if (call == 4 || call == 5) gradients.skip_step("no");
  };
  probe.optimizers = [&] {
    return std::make_unique<Adam>(probe.parameters(), AdamOptions{.lr = 1});
  };
  Trainer(on_device({.precision = "16-mixed", .callbacks = {spy}}))
      .fit(probe, gradients_of({kNan, 5, 5, 5, kNan, 5, 5, 5}));
  std::vector<StepOutcome::Kind> kinds;
  for (const StepOutcome& outcome : spy->outcomes) kinds.push_back(outcome.kind);
  using enum StepOutcome::Kind;
  EXPECT_THAT(kinds, ElementsAre(non_finite, applied, vetoed, vetoed, non_finite, applied, applied,
                                 applied));
  EXPECT_EQ(spy->outcomes.back().loss_scale, 16384);
  EXPECT_NEAR(probe.moved(), 4, 1e-5);
}

TEST_P(OnDevice, GradientsAreTrueAfterASkippedStep) {
  struct Looking : Callback {
    void on_after_optimizer_step(Context& context, const StepOutcome& /*outcome*/) override {
      seen.push_back(context.module().parameters().front().grad()[0].item<double>());
    }
    std::vector<double> seen;
  };
  const auto looking = std::make_shared<Looking>();
  Probe two(2);
  two.step = [&](const Batch& batch, int64_t /*index*/) {
    return 3 * two.w[0] + batch["g"] * two.w[1];
  };
  Trainer(on_device({.precision = "16-mixed", .callbacks = {looking}}))
      .fit(two, gradients_of({kNan, 1}));
  EXPECT_THAT(looking->seen, ElementsAre(3, 3));
}

TEST_P(OnDevice, ClipsAFiniteGradientWhoseSquareOverflows) {
  const Metrics metrics =
      Trainer(on_device({.gradient_clip_val = 2})).fit(probe, gradients_of({1e20}));
  EXPECT_NEAR(metrics.at("grad_norm"), 1e20, 1e14);
  EXPECT_NEAR(probe.moved(), 2, 1e-5);
}

TEST_P(OnDevice, ReadsAnOutcomeOnlyAfterTheNextBackwardPass) {
  std::string events;
  keeper->on_row = [&](int64_t step) { events += "row" + std::to_string(step) + " "; };
  probe.step = [&](const Batch& batch, int64_t index) {
    const at::Tensor loss = (batch["g"] * probe.w).sum();
    loss.register_hook([&, index](const at::Tensor& /*gradient*/) {
      events += "backward" + std::to_string(index) + " ";
    });
    return Loss(loss);
  };
  Trainer(keeping_rows(on_device({.precision = "16-mixed"})))
      .fit(probe, gradients_of({1, kNan, 2}));
  EXPECT_EQ(events, "backward0 backward1 row0 backward2 row1 row2 ");
  // The third backward pass ran under a scale that the host had yet to learn of.
  EXPECT_EQ(keeper->rows.at(2).at("loss_scale"), 32768);
  EXPECT_EQ(probe.moved(), 3);
}

// Calls a function after each batch, and listens to nothing else.
struct AfterBatch : Callback {
  explicit AfterBatch(std::function<void(Context&, int64_t)> function)
      : call(std::move(function)) {}
  void on_train_batch_end(Context& context, const Loss& /*loss*/, const Batch& /*batch*/,
                          int64_t index) override {
    call(context, index);
  }
  std::function<void(Context&, int64_t)> call;
};

TEST_P(OnDevice, AHookThatAsksSoonerGetsTheAnswer) {
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    probe.log("g", batch["g"].sum());
    EXPECT_THAT(probe.context().metrics().at("g"),
                testing::NanSensitiveDoubleEq(batch.on_host("g").item<double>()));
    return Loss((batch["g"] * probe.w).sum());
  };
  std::vector<double> seen;
  const auto ask = std::make_shared<AfterBatch>([&](Context& context, int64_t index) {
    seen.push_back(index == 0   ? context.metrics().at("grad_norm")
                   : index == 1 ? context.loss_scale()
                                : static_cast<double>(context.applied_steps(0)));
  });
  Trainer(on_device({.precision = "16-mixed", .callbacks = {ask}}))
      .fit(probe, gradients_of({3, kNan, 1}));
  EXPECT_THAT(seen, ElementsAre(3, 32768, 2));
}

TEST_P(OnDevice, ASkippedStepLeavesNoNonFiniteBuffer) {
  const auto norm = probe.register_module("norm", torch::nn::BatchNorm1d(1));
  probe.register_buffer("mask", at::full({2}, -HUGE_VAL));
  const at::Tensor narrow = probe.register_buffer("narrow", at::full({3}, 7, at::kHalf));
  probe.step = [&, layer = norm](const Batch& batch, int64_t /*index*/) {
    return Loss((layer->forward(batch["g"].unsqueeze(1)) * probe.w).sum());
  };
  Trainer(on_device()).fit(probe, gradients_of({10, 30, kNan, 1}, 2));
  EXPECT_FLOAT_EQ(norm->running_mean.item<float>(), 2);
  EXPECT_EQ(narrow.sum().item<double>(), 21);
}

TEST_P(OnDevice, TooManySkipsEndTheRunWithTheParameter) {
  const at::Tensor second = probe.register_parameter("second", at::zeros({5000}));
  probe.step = [&](const Batch& batch, int64_t /*index*/) {
    return Loss(probe.w.sum() + (batch["g"] * second[4999]).sum());
  };
  Trainer trainer(on_device({.amp = {.max_consecutive_skips = 2}}));
  EXPECT_THAT([&] { trainer.fit(probe, gradients_of({1, kNan, kNan, 1, 1})); },
              testing::ThrowsMessage<Error>(
                  HasSubstr("2 steps in a row were skipped: the gradient of 'second'")));
  EXPECT_EQ(probe.moved(), 1);
}

TEST_P(OnDevice, AMasterTakesWhatAHookWritesToItsWeight) {
  Probe two(2);
  const auto prune = std::make_shared<AfterBatch>([&](Context& /*context*/, int64_t index) {
    if (index == 0) two.w.data()[0].fill_(0.5);
  });
  Trainer(on_device({.precision = "O2", .amp = {.init_scale = 1024}, .callbacks = {prune}}))
      .fit(two, gradients_of({1, 0x1p-14}));
  EXPECT_TRUE(two.w.equal(at::tensor({0.5F - 0x1p-14F, -1 - 0x1p-14F}))) << two.w;
}

TEST_P(OnDevice, ClippingScaledGradientsEndsTheRun) {
  const auto spy = std::make_shared<Spy>();
  spy->after_backward = [&](Context& /*context*/) {
    torch::nn::utils::clip_grad_norm_(probe.parameters(), 1);
  };
  Trainer trainer(on_device({.precision = "16-mixed", .callbacks = {spy}}));
  EXPECT_THAT([&] { trainer.fit(probe, gradients_of({3})); },
              testing::ThrowsMessage<Error>(HasSubstr("altered the gradient of 'w'")));
}

TEST_P(OnDevice, ResumesBitForBitWithItsRandomNumbers) {
  const auto train = [&](const std::optional<fs::path>& from) {
    seed_everything(from ? 1 : 0);
    Probe noisy(100);
    noisy.step = [&](const Batch& batch, int64_t /*index*/) {
      noisy.log("g", batch["g"].nan_to_num().sum(), {.on_epoch = true});
      return Loss((batch["g"] * at::randn_like(noisy.w) * noisy.w).sum());
    };
    noisy.optimizers = [&] { return std::make_unique<Adam>(noisy.parameters()); };
    const auto save = std::make_shared<AfterBatch>([&](Context& context, int64_t index) {
      if (!from) context.save_checkpoint(folder / std::to_string(index), /*weights_only=*/false);
    });
    TrainerOptions options = on_device({.precision = "16-mixed",
                                        .accumulate_grad_batches = 2,
                                        .default_root_dir = folder.path(),
                                        .callbacks = {save}});
    options.enable_checkpointing = true;
    Trainer trainer(options);
    trainer.fit(noisy, gradients_of({kNan, 1, 2, 3, 1, kNan, 4, 5}), std::nullopt,
                {.ckpt_path = from});
    return read_safetensors(trainer.run_dir().value() / "checkpoints/last.safetensors");
  };
  const State unbroken = train(std::nullopt);
  EXPECT_TRUE(unbroken.contains("random.cuda"));
  for (const char* batch : {"1", "2", "5"})
    EXPECT_THAT(differences(unbroken, train(folder / batch)), testing::IsEmpty()) << batch;
}

TEST_P(OnDevice, EveryBuiltInModelLearnsValidatesAndPredicts) {
  seed_everything(0);
  const at::Tensor tokens = at::arange(17).add(at::arange(64).unsqueeze(1)).remainder(8);
  const DataLoader text({{"x", tokens.slice(1, 0, 16)}, {"y", tokens.slice(1, 1)}},
                        {.batch_size = 16});
  for (const char* precision : {"16-mixed", "O2"}) {
    Gpt gpt({.vocab_size = 8, .block_size = 16, .n_layer = 1, .n_head = 2, .n_embd = 32});
    Lstm lstm({.vocab_size = 8, .embedding_size = 16, .hidden_size = 32, .num_layers = 1});
    for (Module* model : std::initializer_list<Module*>{&gpt, &lstm}) {
      Trainer trainer(on_device({.precision = precision, .max_epochs = 25}));
      EXPECT_LT(trainer.fit(*model, text, text).at("val_loss"), 1) << precision;
      EXPECT_TRUE(model->parameters().front().is_cpu());
      const DataLoader prompt({{"x", tokens.slice(0, 0, 1).slice(1, 0, 4)}});
      EXPECT_TRUE(trainer.predict(*model, prompt).at(0)["tokens"].is_cpu());
    }
  }
}

}  // namespace
}  // namespace fulmen::test
