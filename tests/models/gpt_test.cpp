#include <fulmen/data/text/text_data.h>
#include <fulmen/models/gpt.h>
#include <fulmen/plugins/native_amp.h>
#include <torch/nn/utils/clip_grad.h>

#include "support/program.h"
#include "support/training.h"

namespace fulmen::test {
namespace {

TEST(Gpt, HasGpt2sParametersAndDecaysOnlyMatrices) {
  Gpt gpt({.vocab_size = 100, .block_size = 8, .n_layer = 2, .n_head = 2, .n_embd = 16});
  std::vector<int64_t> sizes;
  for (const ParameterGroup& group : gpt.parameter_groups()) {
    sizes.push_back(0);
    for (const at::Tensor& parameter : group.parameters) {
      EXPECT_EQ(group.weight_decay == 0, parameter.dim() == 1);
      sizes.back() += parameter.numel();
    }
  }
  // One embedding serves as the output layer too.
  EXPECT_THAT(sizes, ElementsAre((100 + 8) * 16 + 2 * 12 * 16 * 16, 2 * 13 * 16 + 2 * 16));
  EXPECT_TRUE(gpt.named_parameters().contains("h.1.attn.c_attn.weight"));
}

TEST(Gpt, CannotSeeTheFuture) {
  Gpt gpt({.n_layer = 2, .n_embd = 16});
  const at::Tensor first = gpt.forward(at::tensor({1, 2, 3, 4}).view({1, 4}))[0];
  const at::Tensor second = gpt.forward(at::tensor({1, 2, 9, 4}).view({1, 4}))[0];
  EXPECT_TRUE(at::allclose(first.narrow(0, 0, 2), second.narrow(0, 0, 2)));
  EXPECT_FALSE(at::allclose(first[3], second[3]));
}

TEST(Gpt, SamplesWhatItLearnedFromACheckpointAlone) {
  const TempDir folder;
  std::string text;
  for (int count = 0; count < 200; ++count) text += "fulmen! ";
  const fs::path corpus = folder.write("text.txt", text);
  const Result fitted = run_in(
      folder, "fit", source_path("configs/gpt.yaml"),
      {"--data.path", corpus, "--trainer.max_steps=150", "--model.n_layer=1", "--model.n_embd=32",
       "--data.block_size=8", "--model.block_size=8", "--data.prompts=men"});
  ASSERT_TRUE(succeeded(fitted));
  EXPECT_THAT(fitted.out,
              AllOf(HasSubstr("men! fulmen!"),
                    testing::EndsWith("Results are in " + (folder / "version_0\n").string())));

  const Result sampled =
      run({"predict", "--ckpt_path", folder / "version_0/checkpoints/last.safetensors",
           "--data.prompts=[ful, 'n! ']", "--model.max_new_tokens=12", "--model.temperature=0"});
  ASSERT_TRUE(succeeded(sampled));
  EXPECT_EQ(sampled.out, "fulmen! fulmen!\nn! fulmen! fulm\n");
}

// Trains one model three ways. FULMEN_TEST_TEXT names another text to do so on.
class ThreeWays : public testing::Test {
 protected:
  static constexpr int64_t kSteps = 400;

  static fs::path text() {
    const char* chosen = std::getenv("FULMEN_TEST_TEXT");
    return chosen != nullptr ? chosen : source_path("LICENSE");
  }

  static double val_loss(const std::function<void(Gpt&, TextData&)>& train) {
    seed_everything(0);
    Gpt gpt({.block_size = 32, .n_layer = 2, .n_embd = 64, .activation = "gelu"});
    TextData data({.path = text(), .block_size = 32, .loader = {.batch_size = 8, .shuffle = true}});
    train(gpt, data);
    return Trainer(quiet()).validate(gpt, data).at("val_loss");
  }

  static double through_the_trainer(const std::string& precision) {
    return val_loss([&](Gpt& gpt, TextData& data) {
      Trainer(quiet({.precision = precision,
                     .max_steps = kSteps,
                     .gradient_clip_val = 1,
                     .limit_val_batches = 0}))
          .fit(gpt, data);
    });
  }

  // The fault that fulmen exists to prevent: the clip comes before the unscale.
  static void clip_scaled_gradients(Gpt& gpt, TextData& data) {
    AdamW optimizer(gpt.parameter_groups());
    std::optional<DataLoader> loader = data.train_dataloader();
    double scale = 65536;
    for (int64_t step = 0; loader && step < kSteps; ++step) {
      loader->seek(step / loader->size(), step % loader->size(), step % loader->size() + 1);
      optimizer.zero_grad();
      const AutocastGuard autocast(at::kCPU, at::kHalf);
      const at::Tensor loss = gpt.training_step(loader->next().value_or(Batch()), 0).value;
      const AutocastGuard off(at::kCPU, std::nullopt);
      (loss * scale).backward();
      if (!std::isfinite(torch::nn::utils::clip_grad_norm_(gpt.parameters(), 1))) {
        scale /= 2;
        continue;
      }
      for (const at::Tensor& parameter : gpt.parameters()) parameter.grad().div_(scale);
      optimizer.step();
    }
  }
};

TEST_F(ThreeWays, MixedPrecisionMatchesFloat32AndClippingScaledGradientsDoesNot) {
  const double full = through_the_trainer("32-true");
  const double mixed = through_the_trainer("16-mixed");
  const double wrong = val_loss(clip_scaled_gradients);
  std::cout << "val_loss: 32-true " << full << ", 16-mixed " << mixed << ", clipped while scaled "
            << wrong << '\n';
  EXPECT_NEAR(mixed, full, 0.005);
  EXPECT_GT(wrong, full + 0.02);
}

}  // namespace
}  // namespace fulmen::test
