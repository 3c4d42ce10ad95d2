#pragma once

#include <fulmen/trainer/metric_set.h>

namespace fulmen {

/// How a language model continues a prompt.
struct SamplingOptions {
  int64_t max_new_tokens = 400;
  double temperature = 0.8;
  std::optional<int64_t> top_k;

  void describe(Schema& schema);
};

namespace detail {

/// The steps that the language models share. They log `train_loss`, `val_loss` and `test_loss` in
/// nats per token, and predict "tokens": the prompt, continued.
class LanguageModel : public Module {
 public:
  /// Logits of shape [batch, length, vocab_size] for tokens of shape [batch, length].
  at::Tensor forward(const at::Tensor& tokens);

  Loss training_step(const Batch& batch, int64_t index) override;
  void validation_step(const Batch& batch, int64_t index) override;
  void test_step(const Batch& batch, int64_t index) override;
  Batch predict_step(const Batch& batch, int64_t index) override;

  /// Matrices first; then biases and norm gains, which get no weight decay.
  std::vector<ParameterGroup> parameter_groups() override;
  Optimizers configure_optimizers() override;

 protected:
  /// Sampling looks back over `context_size` tokens.
  LanguageModel(int64_t vocab_size, int64_t context_size, const SamplingOptions& sampling,
                const MetricSetOptions& scores);

  /// The operands of the linear layer that gives the logits.
  struct OutputLayer {
    at::Tensor input, weight, bias;
  };

 private:
  virtual OutputLayer output_layer(const at::Tensor& tokens) = 0;
  /// Checks the tokens first.
  OutputLayer run_to_output_layer(const at::Tensor& tokens);

  /// Logs the loss and the metrics, and returns the loss with the number of tokens in it.
  Loss logged_loss(const Batch& batch, const std::string& split);
  void log_metrics(const OutputLayer& layer, const at::Tensor& targets, const std::string& split);
  void check_original_input(const Batch& batch) const;
  void check_vocabulary(const at::Tensor& tokens) const;
  at::Tensor sample_next(const at::Tensor& scores) const;

  int64_t vocab_size_;
  int64_t context_size_;
  SamplingOptions sampling_;
  MetricSet metrics_;
};

}  // namespace detail
}  // namespace fulmen
