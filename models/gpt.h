#pragma once

#include <fulmen/trainer/module.h>

namespace fulmen {

namespace detail {
class Transformer;
}

struct GptOptions {
  int64_t vocab_size = 256;
  int64_t block_size = 64;
  int64_t n_layer = 4;
  int64_t n_head = 4;
  int64_t n_embd = 128;
  double dropout = 0;
  bool bias = true;
  std::string activation = "gelu_new";

  int64_t max_new_tokens = 400;
  double temperature = 0.8;
  std::optional<int64_t> top_k;

  void describe(Schema& schema);
};

/// GPT-2's architecture, with its output layer tied to the token embedding. Logs `train_loss`,
/// `val_loss` and `test_loss` in nats per token, and predicts "tokens": the prompt, continued.
/// Its own optimizer is AdamW.
class Gpt : public Module {
 public:
  using Options = GptOptions;
  explicit Gpt(const Options& options = {});

  /// Logits of shape [batch, length, vocab_size] for tokens of shape [batch, length].
  at::Tensor forward(const at::Tensor& tokens);

  Loss training_step(const Batch& batch, int64_t index) override;
  void validation_step(const Batch& batch, int64_t index) override;
  void test_step(const Batch& batch, int64_t index) override;
  Batch predict_step(const Batch& batch, int64_t index) override;

  /// Matrices first; then biases and norm gains, which get no weight decay.
  std::vector<ParameterGroup> parameter_groups() override;
  Optimizers configure_optimizers() override;

 private:
  /// Logs the loss as `name`, and returns it with the number of tokens in it.
  Loss logged_loss(const Batch& batch, const std::string& name);
  at::Tensor sample_next(const at::Tensor& logits) const;

  Options options_;
  std::shared_ptr<detail::Transformer> transformer_;
};

}  // namespace fulmen
