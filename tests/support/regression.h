#pragma once

#include <torch/nn/modules/linear.h>

#include "support/training.h"

namespace fulmen::test {

/// Two layers with dropout, and parameters of every awkward shape. Each starts the same.
struct Regression : Module {
  explicit Regression(double dropout_rate = 0) : dropout(dropout_rate) {
    seed_everything(3);
    first = register_module("first", torch::nn::Linear(4, 33));
    second = register_module("second", torch::nn::Linear(33, 1));
    gain = register_parameter("gain", at::ones({}));
    register_parameter("unused", at::ones({5}));
    register_parameter("tied", first->bias);
  }

  at::Tensor loss_of(const Batch& batch) {
    const at::Tensor hidden = at::dropout(first(batch["x"]).tanh(), dropout, is_training());
    return at::mse_loss(second(hidden) * gain, batch["y"]);
  }
  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    const at::Tensor loss = loss_of(batch);
    log("train_loss", loss);
    return {loss, batch.size()};
  }
  void validation_step(const Batch& batch, int64_t /*index*/) override {
    log("val_loss", loss_of(batch));
  }
  Optimizers configure_optimizers() override {
    if (optimizers) return optimizers();
    return {std::make_unique<AdamW>(parameters(), AdamWOptions{.lr = 0.01}),
            made<ExponentialLR>({.gamma = 0.9}), Interval::step};
  }

  at::Tensor flat_weights() const {
    std::vector<at::Tensor> all;
    for (const at::Tensor& weight : parameters()) all.push_back(weight.detach().flatten());
    return at::cat(all);
  }

  double dropout;
  torch::nn::Linear first{nullptr}, second{nullptr};
  at::Tensor gain;
  std::function<Optimizers()> optimizers;
};

/// Rows `begin` to `end - 1` of an endless table for it.
inline Batch regression_rows(int64_t begin, int64_t end) {
  const at::Tensor x = at::arange(4 * begin, 4 * end, at::kFloat).view({-1, 4}).square().sin();
  return {{"x", x}, {"y", x.sum(1, /*keepdim=*/true)}};
}

/// Quiet, but with checkpoints and logs under `root`.
inline TrainerOptions saving_in(const fs::path& root, const TrainerOptions& given) {
  TrainerOptions options = quiet(given);
  options.enable_checkpointing = options.logger = true;
  options.log_every_n_steps = 1;
  options.default_root_dir = root;
  return options;
}

}  // namespace fulmen::test
