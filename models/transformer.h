#pragma once

#include <fulmen/models/gpt_shape.h>
#include <torch/nn/module.h>

namespace fulmen::detail {

namespace gpt2 {
class Block;
class LayerNorm;
struct Embedding;
}  // namespace gpt2

/// GPT-2's layers. They are registered directly on `owner`, under GPT-2's names.
class Transformer {
 public:
  Transformer(torch::nn::Module& owner, const GptShape& shape);

  /// It is also the weight of the output layer.
  const at::Tensor& embedding() const;
  /// What goes into the output layer. `dropout` is for the embeddings; the blocks follow their own
  /// train or eval mode.
  at::Tensor features(const at::Tensor& tokens, double dropout) const;

 private:
  std::shared_ptr<gpt2::Embedding> tokens_;
  std::shared_ptr<gpt2::Embedding> positions_;
  std::vector<std::shared_ptr<gpt2::Block>> blocks_;
  std::shared_ptr<gpt2::LayerNorm> final_norm_;
};

}  // namespace fulmen::detail
