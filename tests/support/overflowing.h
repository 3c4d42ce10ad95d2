#pragma once

#include <torch/nn/modules/linear.h>

#include "support/training.h"

namespace fulmen::test {

/// Three linear layers, with a norm after whatever `between` makes of the first two.
struct ThreeLayers : Module {
  using Between = std::function<at::Tensor(ThreeLayers&, const at::Tensor&)>;

  explicit ThreeLayers(Between code) : between(std::move(code)) {}

  at::Tensor forward(const at::Tensor& x) { return head(at::layer_norm(between(*this, x), {8})); }
  at::Tensor loss_on(const Batch& batch) { return at::mse_loss(forward(batch["x"]), batch["y"]); }
  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    const at::Tensor loss = loss_on(batch);
    kept_losses.push_back(loss.detach());
    return loss;
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override {
    log("val_loss", loss_on(batch));
  }
  Optimizers configure_optimizers() override {
    return std::make_unique<SGD>(parameters(), SGDOptions{.lr = 0.02});
  }
  std::vector<double> losses() const {
    std::vector<double> values;
    values.reserve(kept_losses.size());
    for (const at::Tensor& loss : kept_losses) values.push_back(loss.item<double>());
    return values;
  }

  Between between;
  torch::nn::Linear first = register_module("first", (seed_everything(3), torch::nn::Linear(8, 8)));
  torch::nn::Linear second = register_module("second", torch::nn::Linear(8, 8));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(8, 1));
  std::vector<at::Tensor> kept_losses;
};

inline at::Tensor both_layers(ThreeLayers& model, const at::Tensor& x) {
  return model.second(model.first(x));
}

/// 48 samples. Those from `begin` to `end - 1` are `factor` times as large.
inline Batch samples_times(double factor = 1, int64_t begin = 0, int64_t end = 48) {
  seed_everything(5);
  const at::Tensor x = at::randn({48, 8});
  const at::Tensor y = x.narrow(1, 0, 1).sign();
  x.slice(0, begin, end).mul_(factor);
  return {{"x", x}, {"y", y}};
}

inline DataLoader in_fours(const Batch& samples) { return DataLoader(samples, {.batch_size = 4}); }

inline int64_t skipped_in(const Spy& spy) {
  return std::ranges::count(spy.outcomes, false, &StepOutcome::applied);
}

}  // namespace fulmen::test
