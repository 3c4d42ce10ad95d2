#pragma once

#include <fulmen/trainer/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

namespace fulmen::bench {

/// The GPT of width 768 as a user would write it, with nothing of fulmen's but the step.
class UserGpt : public Module {
 public:
  UserGpt() {
    const auto list = register_module("h", torch::nn::ModuleList());
    for (int layer = 0; layer < kLayers; ++layer)
      list->push_back(blocks_.emplace_back(std::make_shared<Block>()));
  }

  Loss training_step(const Batch& batch, int64_t /*index*/) override {
    at::Tensor x = tokens_(batch["x"]) + positions_->weight;
    for (const auto& block : blocks_) x = block->forward(x);
    const at::Tensor logits = at::linear(norm_(x), tokens_->weight);
    const at::Tensor loss = at::cross_entropy_loss(logits.flatten(0, 1), batch["y"].flatten());
    log("train_loss", loss);
    return loss;
  }

 private:
  static constexpr int kLayers = 4;
  static constexpr int64_t kHeads = 12;
  static constexpr int64_t kWidth = 768;

  static torch::nn::LayerNorm new_norm() { return torch::nn::LayerNorm(std::vector{kWidth}); }

  struct Block : torch::nn::Module {
    at::Tensor forward(const at::Tensor& input) {
      const auto parts =
          qkv(norm_1(input)).unflatten(2, {3, kHeads, -1}).permute({2, 0, 3, 1, 4}).unbind();
      const at::Tensor mixed = at::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0,
                                                                /*is_causal=*/true);
      const at::Tensor x = input + out(mixed.transpose(1, 2).flatten(2));
      return x + down(at::gelu(up(norm_2(x)), "tanh"));
    }

    using Linear = torch::nn::Linear;
    torch::nn::LayerNorm norm_1 = register_module("ln_1", new_norm());
    torch::nn::LayerNorm norm_2 = register_module("ln_2", new_norm());
    std::shared_ptr<Module> attention = register_module("attn", std::make_shared<Module>());
    Linear qkv = attention->register_module("c_attn", Linear(kWidth, 3 * kWidth));
    Linear out = attention->register_module("c_proj", Linear(kWidth, kWidth));
    std::shared_ptr<Module> mlp = register_module("mlp", std::make_shared<Module>());
    Linear up = mlp->register_module("c_fc", Linear(kWidth, 4 * kWidth));
    Linear down = mlp->register_module("c_proj", Linear(4 * kWidth, kWidth));
  };

  torch::nn::Embedding tokens_ = register_module("wte", torch::nn::Embedding(256, kWidth));
  torch::nn::Embedding positions_ = register_module("wpe", torch::nn::Embedding(512, kWidth));
  torch::nn::LayerNorm norm_ = register_module("ln_f", new_norm());
  std::vector<std::shared_ptr<Block>> blocks_;
};

}  // namespace fulmen::bench
