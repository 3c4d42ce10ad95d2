#pragma once

#include <fulmen/fulmen.h>
#include <torch/nn/modules/linear.h>

class Regressor : public fulmen::Module {
 public:
  // What the config may set, under model.init_args.
  struct Options {
    int64_t width = 32;
    void describe(fulmen::Schema& schema) { schema.field("width", width, "Hidden units").min(1); }
  };

  explicit Regressor(const Options& options)
      : hidden_(register_module("hidden", torch::nn::Linear(1, options.width))),
        output_(register_module("output", torch::nn::Linear(options.width, 1))) {}

  fulmen::Loss training_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    const torch::Tensor loss = loss_on(batch);
    log("train_loss", loss);
    // With its rows as the weight, accumulated batches and several ranks equal one large batch.
    return {loss, batch.size()};
  }

  void validation_step(const fulmen::Batch& batch, int64_t /*index*/) override {
    log("val_loss", loss_on(batch), {.prog_bar = true});
  }

 private:
  torch::Tensor loss_on(const fulmen::Batch& batch) {
    return torch::mse_loss(output_->forward(hidden_->forward(batch["x"]).tanh()), batch["y"]);
  }

  torch::nn::Linear hidden_;
  torch::nn::Linear output_;
};
