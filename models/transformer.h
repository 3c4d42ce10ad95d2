#pragma once

#include <fulmen/models/gpt_shape.h>
#include <torch/nn/module.h>

namespace fulmen::detail {

/// GPT-2's layers. They are registered directly on `owner`, under GPT-2's names.
class Transformer {
 public:
  Transformer(torch::nn::Module& owner, const GptShape& shape);
  Transformer(const Transformer&) = delete;
  Transformer& operator=(const Transformer&) = delete;
  ~Transformer();

  /// It is also the weight of the output layer.
  const at::Tensor& embedding() const;
  /// What goes into the output layer. `dropout` is for the embeddings; the blocks follow their own
  /// train or eval mode.
  at::Tensor features(const at::Tensor& tokens, double dropout) const;

 private:
  struct Layers;
  std::unique_ptr<Layers> layers_;
};

}  // namespace fulmen::detail
