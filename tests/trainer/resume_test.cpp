#include <fulmen/core/safetensors.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adamw.h>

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
      return std::make_unique<SGD>(std::vector{probe.w, outside}, SgdOptions{.lr = 1});
    };
    Trainer({.max_steps = steps, .default_root_dir = folder.path()})
        .fit(probe, gradients_of({0}), {}, {.ckpt_path = "last"});
    return outside.item<double>();
  };
  train(2);
  EXPECT_EQ(train(3), -3);
}

TEST(Weights, ThatDoNotFitAreRefusedByName) {
  const TempDir folder;
  State file;
  file.set_tensor("w", at::ones({3}));
  file.set_tensor("extra", at::ones({1}));
  write_safetensors(folder / "w.safetensors", file);
  Probe probe(2);
  probe.register_parameter("bias", at::zeros({1}));
  Trainer trainer(quiet());
  EXPECT_THAT(error_of<InputError>([&] {
                trainer.validate(probe, gradients_of({1}),
                                 {.weights_path = folder / "w.safetensors"});
              }),
              AllOf(HasSubstr("'w' is [3] in the file but [2] in the model"),
                    HasSubstr("the model has no 'extra'"), HasSubstr("the file lacks 'bias'")));
  EXPECT_THAT(error_of<InputError>([&] {
                trainer.validate(probe, gradients_of({1}), {.ckpt_path = folder / "w.safetensors"});
              }),
              HasSubstr("pass it as weights_path"));
  EXPECT_EQ(probe.moved(), 0);
}

}  // namespace
}  // namespace fulmen::test
