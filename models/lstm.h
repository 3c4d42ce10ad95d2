#pragma once

#include <fulmen/models/language_model.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/rnn.h>

namespace fulmen {

struct LstmOptions {
  int64_t vocab_size = 256;
  int64_t embedding_size = 64;
  int64_t hidden_size = 256;
  int64_t num_layers = 1;
  double dropout = 0;
  int64_t context_size = 64;
  SamplingOptions sampling;
  MetricSetOptions scores;

  void describe(Schema& schema);
};

/// A recurrent language model. Each block starts from a state of zeros. Its own optimizer is AdamW.
class Lstm : public detail::LanguageModel {
 public:
  using Options = LstmOptions;
  explicit Lstm(const Options& options = {});

 private:
  OutputLayer output_layer(const at::Tensor& tokens) final;

  Options options_;
  torch::nn::Embedding embedding_;
  torch::nn::LSTM lstm_;
  torch::nn::Linear output_;
};

}  // namespace fulmen
