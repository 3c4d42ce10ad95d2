#include <ATen/Functions.h>
#include <fulmen/backend/kernels/linear.h>
#include <fulmen/models/transformer.h>
#include <fulmen/precision/recompute.h>

#include <cmath>

namespace fulmen::detail {
namespace gpt2 {

constexpr double kInitialSpread = 0.02;

// A weight and perhaps a bias, registered under GPT-2's names.
class Affine : public torch::nn::Module {
 public:
  Affine(const at::Tensor& initial_weight, bool with_bias)
      : weight_(register_parameter("weight", initial_weight)) {
    if (with_bias) bias_ = register_parameter("bias", at::zeros({initial_weight.size(0)}));
  }

 protected:
  const at::Tensor& weight() const { return weight_; }
  const at::Tensor& bias() const { return bias_; }

 private:
  at::Tensor weight_;
  at::Tensor bias_;
};

struct Linear : Affine {
  Linear(int64_t in, int64_t out, bool with_bias, double spread)
      : Affine(at::randn({out, in}) * spread, with_bias) {}
  at::Tensor forward(const at::Tensor& x) const {
    const at::Tensor fast = linear_if_faster(x, weight(), bias());
    return fast.defined() ? fast : at::linear(x, weight(), bias());
  }
};

class LayerNorm : public Affine {
 public:
  explicit LayerNorm(const GptShape& shape)
      : Affine(at::ones({shape.n_embd}), shape.bias), epsilon_(shape.layer_norm_epsilon) {}
  at::Tensor forward(const at::Tensor& x) const {
    return at::layer_norm(x, weight().sizes(), weight(), bias(), epsilon_);
  }

 private:
  double epsilon_;
};

struct Embedding : Affine {
  Embedding(int64_t count, int64_t width)
      : Affine(at::randn({count, width}) * kInitialSpread, false) {}
  using Affine::weight;
};

class Block : public torch::nn::Module {
 public:
  explicit Block(const GptShape& shape)
      : heads_(shape.n_head),
        dropout_(shape.dropout),
        approximation_(shape.activation == "gelu" ? "none" : "tanh") {
    const int64_t width = shape.n_embd;
    // Each layer adds twice to the residual stream, whose variance should not grow with depth.
    const double residual_spread =
        kInitialSpread / std::sqrt(2 * static_cast<double>(shape.n_layer));
    const auto linear = [&](int64_t in, int64_t out, double spread) {
      return std::make_shared<Linear>(in, out, shape.bias, spread);
    };
    attention_norm_ = register_module("ln_1", std::make_shared<LayerNorm>(shape));
    const auto attention = register_module("attn", std::make_shared<torch::nn::Module>());
    attention_in_ = attention->register_module("c_attn", linear(width, 3 * width, kInitialSpread));
    attention_out_ = attention->register_module("c_proj", linear(width, width, residual_spread));
    mlp_norm_ = register_module("ln_2", std::make_shared<LayerNorm>(shape));
    const auto mlp = register_module("mlp", std::make_shared<torch::nn::Module>());
    mlp_in_ = mlp->register_module("c_fc", linear(width, shape.n_inner, kInitialSpread));
    mlp_out_ = mlp->register_module("c_proj", linear(shape.n_inner, width, residual_spread));
  }

  at::Tensor forward(const at::Tensor& input) const {
    const at::Tensor x = input + dropped(attend(attention_norm_->forward(input)));
    return x + dropped(mlp_out_->forward(
                   at::gelu(mlp_in_->forward(mlp_norm_->forward(x)), approximation_)));
  }

 private:
  at::Tensor dropped(const at::Tensor& x) const { return at::dropout(x, dropout_, is_training()); }

  at::Tensor attend(const at::Tensor& x) const {
    std::vector<at::Tensor> parts = attention_in_->forward(x).chunk(3, 2);
    for (at::Tensor& part : parts) part = part.unflatten(2, {heads_, -1}).transpose(1, 2);
    const at::Tensor mixed =
        at::scaled_dot_product_attention(parts[0], parts[1], parts[2], std::nullopt,
                                         is_training() ? dropout_ : 0, /*is_causal=*/true);
    return attention_out_->forward(mixed.transpose(1, 2).flatten(2));
  }

  int64_t heads_;
  double dropout_;
  std::string_view approximation_;
  std::shared_ptr<LayerNorm> attention_norm_, mlp_norm_;
  std::shared_ptr<Linear> attention_in_, attention_out_, mlp_in_, mlp_out_;
};

struct Blocks : torch::nn::Module {};

}  // namespace gpt2

Transformer::Transformer(torch::nn::Module& owner, const GptShape& shape) {
  tokens_ = owner.register_module(
      "wte", std::make_shared<gpt2::Embedding>(shape.vocab_size, shape.n_embd));
  positions_ = owner.register_module(
      "wpe", std::make_shared<gpt2::Embedding>(shape.n_positions, shape.n_embd));
  const auto list = owner.register_module("h", std::make_shared<gpt2::Blocks>());
  for (int64_t index = 0; index < shape.n_layer; ++index) {
    blocks_.push_back(
        list->register_module(std::to_string(index), std::make_shared<gpt2::Block>(shape)));
  }
  final_norm_ = owner.register_module("ln_f", std::make_shared<gpt2::LayerNorm>(shape));
}

const at::Tensor& Transformer::embedding() const { return tokens_->weight(); }

at::Tensor Transformer::features(const at::Tensor& tokens, double dropout) const {
  at::Tensor x =
      at::embedding(embedding(), tokens) + positions_->weight().narrow(0, 0, tokens.size(1));
  x = at::dropout(x, dropout, /*train=*/true);
  for (const auto& block : blocks_) x = recompute_if_named(block, x);
  return final_norm_->forward(x);
}

}  // namespace fulmen::detail
