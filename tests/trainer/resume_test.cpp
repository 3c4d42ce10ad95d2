#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

#include "support/data_files.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

// Depends on everything that a checkpoint must hold: order, dropout, moments, scale and schedule.
struct Noisy : Module {
  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    const auto loss =
        layer->forward(at::dropout(batch["x"], 0.3, true)).to(at::kFloat).square().mean();
    log("mean_loss", loss, {.on_step = false, .on_epoch = true});
    return {loss, batch.size()};
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override {
    log("val_loss", (layer->forward(batch["x"]) + at::rand({1})).mean());
  }
  Optimizers configure_optimizers() override {
    if (stock) {
      return {std::make_unique<torch::optim::AdamW>(parameters(), 0.05),
              std::make_shared<ReduceLROnPlateau>(
                  ReduceLROnPlateauOptions{.monitor = "mean_loss", .mode = "max", .patience = 0})};
    }
    return {std::make_unique<AdamW>(parameters(), AdamWOptions{.lr = 0.05}),
            std::make_shared<ExponentialLR>(ExponentialLROptions{0.9}), Interval::step};
  }

  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(4, 2));
  bool stock = false;
};

// Saves from every hook that a user is likely to save from.
struct SaveEverywhere : Callback {
  Role role() const override { return Role::monitor; }
  void on_train_batch_end(Context& context, const Loss& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    save(context);
  }
  void on_validation_end(Context& context) override {
    if (!context.sanity_checking()) save(context);
  }
  void on_train_epoch_end(Context& context) override { save(context); }
  void save(Context& context) {
    saved.push_back(folder / (std::to_string(saved.size()) + ".safetensors"));
    context.save_checkpoint(saved.back(), /*weights_only=*/false);
  }

  TempDir folder;
  std::vector<fs::path> saved;
};

class Resume : public testing::TestWithParam<std::tuple<std::string, bool>> {
 protected:
  static std::pair<at::Tensor, Metrics> train(TrainerOptions options, const RunOptions& run,
                                              uint64_t seed) {
    seed_everything(seed);
    Noisy module;
    module.stock = std::get<1>(GetParam());
    const Batch rows{{"x", at::arange(44.0).view({11, 4}).sin()}};
    options.precision = std::get<0>(GetParam());
    options.amp.loss_scale = "dynamic";
    options.amp.stochastic_rounding = options.precision == "bf16-true";
    options.amp.growth_interval = 2;
    options.max_epochs = 3;
    options.accumulate_grad_batches = 4;
    options.val_check_interval = 3;
    options.enable_progress_bar = options.enable_model_summary = options.logger = false;
    const Metrics metrics =
        Trainer(options).fit(module, DataLoader(rows, {.batch_size = 2, .shuffle = true}),
                             DataLoader(rows, {.batch_size = 8}), run);
    return {module.layer->weight, metrics};
  }
};

INSTANTIATE_TEST_SUITE_P(WithOwnOrStockOptimizer, Resume,
                         testing::Combine(testing::Values("16-mixed", "O2", "16-true", "bf16-true",
                                                          "O0"),
                                          testing::Bool()));

TEST_P(Resume, FromAnyHookIsBitIdentical) {
  const auto saver = std::make_shared<SaveEverywhere>();
  const auto [weights, metrics] =
      train({.enable_checkpointing = false, .callbacks = {saver}}, {}, 1);
  ASSERT_EQ(saver->saved.size(), 27);
  for (const fs::path& checkpoint : saver->saved) {
    const auto resumed = train({.enable_checkpointing = false}, {.ckpt_path = checkpoint}, 2);
    EXPECT_TRUE(resumed.first.equal(weights)) << checkpoint.filename();
    EXPECT_EQ(resumed.second, metrics) << checkpoint.filename();
  }
}

TEST_P(Resume, FromLastGoesOnAfterMaxSteps) {
  const TempDir folder;
  const at::Tensor unbroken = train({.enable_checkpointing = false}, {}, 1).first;
  train({.max_steps = 1, .default_root_dir = folder.path()}, {.ckpt_path = "last"}, 1);
  train({.max_steps = 4, .default_root_dir = folder.path()}, {.ckpt_path = "last"}, 2);
  EXPECT_TRUE(
      train({.default_root_dir = folder.path()}, {.ckpt_path = "last"}, 3).first.equal(unbroken));
}

TEST(Weights, OutsideTheModuleAreResumedToo) {
  const TempDir folder;
  const auto train = [&](int64_t steps) {
    Probe probe;
    const at::Tensor outside = at::zeros({1}).requires_grad_();
    probe.step = [&](const Batch& /*batch*/, int64_t /*index*/) { return probe.w + outside; };
    probe.optimizers = [&] {
      return std::make_unique<SGD>(std::vector{probe.w, outside}, SGDOptions{.lr = 1});
    };
    Trainer({.max_steps = steps, .default_root_dir = folder.path()})
        .fit(probe, gradients_of({0}), {}, {.ckpt_path = "last"});
    return outside.item<double>();
  };
  train(2);
  EXPECT_EQ(train(3), -3);
}

// Its hooks change the weights, the flags and its own state, so none may be missed or repeated.
struct Busy : ManualModule {
  void manual_step(const Batch& batch, int64_t index, ManualOptimization& optimization) override {
    const at::Tensor rows = at::embedding(table, batch["x"], -1, false, /*sparse=*/true);
    const at::Tensor output = norm->forward(at::dropout(rows, 0.2, true) * gain).to(at::kFloat);
    optimization.manual_backward(output.sin().mean());
    optimization.step(0);
    // The second one's gradients wait across batches.
    if (index % 3 == 2) optimization.step(1);
  }
  void validation_step(const Batch& /*batch*/, int64_t /*index*/) override { drift(); }
  void on_train_epoch_start(Context& context) override {
    norm->train(context.current_epoch() != 1);
    norm->bias.set_requires_grad(context.current_epoch() != 1);
  }
  void on_train_batch_end(Context& /*context*/, const Loss& /*loss*/, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    drift();
  }
  void on_validation_end(Context& /*context*/) override { drift(); }
  void on_train_epoch_end(Context& /*context*/) override { drift(); }
  void on_train_end(Context& /*context*/) override { drift(); }
  void drift() { gain.detach().add_(at::rand({1}), 0.01 * static_cast<double>(++drifts)); }

  Optimizers configure_optimizers() override {
    std::vector<at::Tensor> dense = norm->parameters();
    dense.push_back(gain);
    Optimizers both(std::make_unique<AdamW>(dense));
    both.add({std::make_unique<SGD>(std::vector{table}, SGDOptions{.lr = 1})});
    return both;
  }
  State state_dict() const override {
    State state;
    state.set_integer("drifts", drifts);
    return state;
  }
  void load_state_dict(const State& state) override { drifts = state.integer("drifts"); }

  at::Tensor table = register_parameter("table", at::randn({5, 3}));
  at::Tensor gain = register_parameter("gain", at::ones({3}));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(3));
  int64_t drifts = 0;
};

// Asks for a checkpoint from the middle of a step or a validation too.
struct SaveAnywhere : SaveEverywhere {
  Role role() const override { return Role::checkpoint; }
  void on_train_start(Context& context) override { save(context); }
  void on_train_epoch_start(Context& context) override { save(context); }
  void on_after_backward(Context& context) override { save(context); }
  void on_before_optimizer_step(Context& context, Gradients& /*gradients*/) override {
    save(context);
  }
  void on_validation_batch_end(Context& context, const Batch& /*batch*/,
                               int64_t /*index*/) override {
    save(context);
  }
  void on_train_end(Context& context) override { save(context); }
};

State fit_busy(const TempDir& root, TrainerOptions options, const RunOptions& run = {}) {
  seed_everything(run.ckpt_path ? 2 : 1);
  Busy module;
  options.precision = "16-mixed";
  options.max_epochs = 3;
  options.val_check_interval = 3;
  options.num_sanity_val_steps = 0;
  options.default_root_dir = root.path();
  Trainer trainer(options);
  stderr_of([&] {
    trainer.fit(
        module,
        DataLoader({{"x", at::arange(16).remainder(5)}}, {.batch_size = 4, .shuffle = true}),
        gradients_of({1, 2}), run);
  });
  const State file = read_safetensors(trainer.run_dir().value() / "checkpoints/last.safetensors");
  EXPECT_TRUE(file.tensor("model.gain").equal(module.gain));
  return file;
}

TEST(BusyModule, ResumesFromASaveAskedForInAnyHook) {
  const TempDir root;
  const auto saver = std::make_shared<SaveAnywhere>();
  const State unbroken = fit_busy(root, {.callbacks = {saver}});
  ASSERT_GT(saver->saved.size(), 50);
  for (const fs::path& checkpoint : saver->saved)
    EXPECT_THAT(differences(fit_busy(root, {}, {.ckpt_path = checkpoint}), unbroken), IsEmpty())
        << checkpoint.filename();
}

TEST(BusyModule, ResumesAsIfTheHooksThatEndARunHadNotBeenCalled) {
  const State unbroken = fit_busy(TempDir(), {});
  for (const TrainerOptions& limit :
       {TrainerOptions{.max_steps = 4}, TrainerOptions{.max_steps = 6}, TrainerOptions{}}) {
    const TempDir root;
    fit_busy(root, limit);
    EXPECT_THAT(differences(fit_busy(root, {}, {.ckpt_path = "last"}), unbroken), IsEmpty())
        << limit.max_steps;
  }
  const TempDir root;
  const auto stopper = std::make_shared<Spy>();
  stopper->batch_end = [](Context& context) {
    if (context.global_step() == 5) context.request_stop();
  };
  fit_busy(root, {.callbacks = {stopper}});
  EXPECT_THAT(differences(fit_busy(root, {}, {.ckpt_path = "last"}), unbroken), IsEmpty());
}

TEST(MidWindow, ASaveKeepsTheGradientsAndTheBuffersToGoBackTo) {
  const auto saver = std::make_shared<SaveEverywhere>();
  const auto train = [](const std::vector<double>& values, TrainerOptions options, RunOptions run) {
    run.may_diverge = true;
    Probe probe;
    const at::Tensor sum = probe.register_buffer("sum", at::zeros({1}));
    probe.step = [&](const Batch& batch, int64_t /*index*/) {
      sum.add_(batch["g"]);
      return batch["g"] * probe.w;
    };
    options.accumulate_grad_batches = 4;
    Trainer(quiet(options)).fit(probe, gradients_of(values), {}, run);
    return std::pair(probe.moved(), sum.item<double>());
  };
  for (const auto& [values, wanted] :
       {std::pair(std::vector<double>{1, 2, 3, 6}, std::pair(3.0, 12.0)),
        std::pair(std::vector<double>{1, kNan, 3, 6}, std::pair(0.0, 0.0))}) {
    saver->saved.clear();
    EXPECT_EQ(train(values, {.callbacks = {saver}}, {}), wanted);
    EXPECT_EQ(train(values, {}, {.ckpt_path = saver->saved.at(1)}), wanted);
  }
}

}  // namespace
}  // namespace fulmen::test
