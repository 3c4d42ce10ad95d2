#pragma once

#include <fulmen/models/language_model.h>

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
  SamplingOptions sampling;

  void describe(Schema& schema);
};

/// GPT-2's architecture, with its output layer tied to the token embedding. Its own optimizer is
/// AdamW, with weight decay on matrices only.
class Gpt : public detail::LanguageModel {
 public:
  using Options = GptOptions;
  explicit Gpt(const Options& options = {});

 private:
  at::Tensor logits(const at::Tensor& tokens) override;

  Options options_;
  std::shared_ptr<detail::Transformer> transformer_;
};

}  // namespace fulmen
