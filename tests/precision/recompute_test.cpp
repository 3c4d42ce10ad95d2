#include <fulmen/callbacks/recompute.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "support/archives.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

struct NoisyBlock : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    const at::Tensor hidden = at::dropout(norm(linear(x)), 0.3, is_training()).tanh();
    activation = hidden.storage().getWeakStorageImpl();
    ++calls;
    return linear(hidden);
  }

  torch::nn::Linear linear = register_module("linear", torch::nn::Linear(4, 4));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(4));
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> activation;
  int calls = 0;
};

struct TwiceThroughBlock : Module {
  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    const at::Tensor output = recompute_if_named(block, recompute_if_named(block, batch["x"]));
    has_kept_activation = !block->activation->expired();
    return at::cross_entropy_loss(output, batch["y"]);
  }
  Optimizers configure_optimizers() override { return std::make_unique<AdamW>(parameters()); }

  std::shared_ptr<NoisyBlock> block = register_module("block", std::make_shared<NoisyBlock>());
  bool has_kept_activation = false;
};

class Recomputing : public InEveryPrecision {};
INSTANTIATE_TEST_SUITE_P(In, Recomputing,
                         testing::Values("32-true", "16-mixed", "fp8-mixed", "O2"));

TEST_P(Recomputing, KeepsNoActivationAndGivesTheSameWeightsAndStatistics) {
  const auto trained = [](const std::vector<std::shared_ptr<Callback>>& callbacks) {
    seed_everything(2);
    auto module = std::make_unique<TwiceThroughBlock>();
    fit(*module, DataLoader(archive_batch(), {.batch_size = 5}),
        tuned({.max_epochs = 4, .callbacks = callbacks}));
    return module;
  };
  const auto plain = trained({});
  const auto recomputed = trained({made<Recompute>({{"block"}})});
  EXPECT_EQ(plain->has_kept_activation, true);
  EXPECT_EQ(recomputed->has_kept_activation, false);
  EXPECT_EQ(recomputed->block->calls, 2 * plain->block->calls);
  const State expected = detail::weights_of(*plain);
  for (const auto& [name, tensor] : expected.tensors())
    EXPECT_TRUE(detail::weights_of(*recomputed).tensor(name).equal(tensor)) << name;
}

TEST_P(Recomputing, GivesAnExportedGraphTheSameCheckpoint) {
  const TempDir folder;
  const fs::path config = config_for_archive(folder, archive_path("classifier"));
  for (const char* callbacks : {"[]", "{class_path: Recompute, init_args: {modules: blocks.*}}"}) {
    const Result result =
        run_in(folder, "fit", config,
               {"--trainer.precision", GetParam(), "--trainer.callbacks", callbacks});
    ASSERT_TRUE(succeeded(result));
    EXPECT_THAT(result.err, Not(HasSubstr("no effect")));
  }
  const State plain = read_weights(last_checkpoint(folder));
  const State recomputed = read_weights(last_checkpoint(folder, 1));
  for (const auto& [name, tensor] : plain.tensors())
    EXPECT_TRUE(recomputed.tensor(name).equal(tensor)) << name;
}

TEST(Recompute, RefusesAFunctionThatCannotBeRepeated) {
  const torch::nn::Module none;
  const at::Tensor x = at::ones({3}).requires_grad_() * 2;
  const auto calls = std::make_shared<int>();
  const at::Tensor fickle = recompute(
      none, [calls](const at::Tensor& a) { return ++*calls == 1 ? a.sin() : a.sin().sin(); }, x);
  EXPECT_THAT(error_of([&] { fickle.sum().backward(); }),
              HasSubstr("did something else the second time"));
  const at::Tensor sine = recompute(none, [](const at::Tensor& a) { return a.sin(); }, x);
  x.add_(1);
  EXPECT_THAT(error_of([&] { sine.sum().backward(); }), HasSubstr("changed in place"));
}

TEST(Recompute, SaysWhenTheModelDoesNotAskForIt) {
  const TempDir folder;
  EXPECT_THAT(
      run_in(folder, "fit", mlp_config(),
             {"--trainer.callbacks={class_path: Recompute, init_args: {modules: layers.0}}"})
          .err,
      HasSubstr("Recompute has no effect"));
}

}  // namespace
}  // namespace fulmen::test
