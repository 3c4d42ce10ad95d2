// Two optimizers under manual optimization: a GAN that learns a ring of points.
//   gan fit --config examples/gan.yaml
#include <fulmen/fulmen.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>

namespace {

constexpr int64_t kNoise = 4;
constexpr double kRadius = 2;

class Ring : public fulmen::DataModule {
 public:
  std::optional<fulmen::DataLoader> train_dataloader() override {
    return fulmen::DataLoader({{"x", points_}}, {.batch_size = 128, .shuffle = true});
  }
  std::optional<fulmen::DataLoader> val_dataloader() override {
    return fulmen::DataLoader({{"x", points_}}, {.batch_size = 4096});
  }

 private:
  static torch::Tensor draw() {
    const auto directions = torch::randn({4096, 2});
    return kRadius * directions / directions.norm(2, 1, /*keepdim=*/true) +
           0.1 * torch::randn({4096, 2});
  }

  torch::Tensor points_ = draw();
};

class Gan : public fulmen::ManualModule {
 public:
  void manual_step(const fulmen::Batch& batch, int64_t /*index*/,
                   fulmen::ManualOptimization& optimization) override {
    const auto fake = generate(batch);

    const auto critic_loss =
        loss_for(batch["x"], /*real=*/true) + loss_for(fake.detach(), /*real=*/false);
    optimization.manual_backward(critic_loss, kCritic);
    optimization.step(kCritic);

    // Naming the optimizer keeps this loss's gradients out of the critic.
    const auto generator_loss = loss_for(fake, /*real=*/true);
    optimization.manual_backward(generator_loss, kGenerator);
    optimization.step(kGenerator);

    log("critic_loss", critic_loss);
    log("generator_loss", generator_loss);
  }

  void validation_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    const auto radii = generate(batch).to(torch::kFloat).norm(2, 1);
    log("val_loss", (radii - kRadius).abs().mean(), {.prog_bar = true});
  }

  fulmen::Optimizers configure_optimizers() override {
    const fulmen::AdamOptions adam{.lr = 2e-3, .betas = {0.5, 0.99}};
    return fulmen::Optimizers()
        .add({.optimizer = std::make_unique<fulmen::Adam>(critic_->parameters(), adam),
              .gradient_clip_val = 5})
        .add({.optimizer = std::make_unique<fulmen::Adam>(generator_->parameters(), adam)});
  }

 private:
  static constexpr size_t kCritic = 0;
  static constexpr size_t kGenerator = 1;

  static torch::nn::Sequential network(int64_t in, int64_t out) {
    return torch::nn::Sequential(torch::nn::Linear(in, 64), torch::nn::SiLU(),
                                 torch::nn::Linear(64, 64), torch::nn::SiLU(),
                                 torch::nn::Linear(64, out));
  }

  // The noise takes the batch's type, so that this also works when the model is cast to 16 bits.
  torch::Tensor generate(const fulmen::Batch& batch) {
    return generator_->forward(torch::randn({batch.size(), kNoise}).to(batch["x"].options()));
  }

  torch::Tensor loss_for(const torch::Tensor& points, bool real) {
    const auto scores = critic_->forward(points);
    return torch::binary_cross_entropy_with_logits(scores, torch::full_like(scores, real ? 1 : 0));
  }

  torch::nn::Sequential generator_ = register_module("generator", network(kNoise, 2));
  torch::nn::Sequential critic_ = register_module("critic", network(2, 1));
};

}  // namespace

int main(int argc, char** argv) {
  return fulmen::App().add<Gan>("Gan").add<Ring>("Ring").run(argc, argv);
}
