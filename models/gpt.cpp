#include <fmt/format.h>
#include <fulmen/data/text_data.h>
#include <fulmen/models/gpt.h>
#include <fulmen/models/transformer.h>
#include <fulmen/optim/adam.h>

namespace fulmen {

void GptOptions::describe(Schema& schema) {
  schema.field("vocab_size", vocab_size, "Different tokens; 256 for bytes").min(1);
  schema.field("block_size", block_size, "The longest context").min(1);
  schema.field("n_layer", n_layer, "Transformer blocks").min(1);
  schema.field("n_head", n_head, "Attention heads").min(1);
  schema.field("n_embd", n_embd, "Width of the embeddings").min(1);
  schema.field("dropout", dropout, "Dropout probability").min(0).below(1);
  schema.field("bias", bias, "Give linear layers and norms a bias");
  schema.field("activation", activation, "GPT-2's tanh form of GELU, or the exact one")
      .one_of({"gelu_new", "gelu"});
  schema.field("max_new_tokens", max_new_tokens, "Tokens to sample in prediction").min(1);
  schema
      .field("temperature", temperature, "Higher samples more freely; 0 takes the likeliest token")
      .min(0);
  schema.field("top_k", top_k, "Sample only from this many of the likeliest tokens").min(1);
}

Gpt::Gpt(const Options& options) : options_(checked(options, "model")) {
  if (options_.n_embd % options_.n_head != 0) {
    throw OptionError("n_embd", fmt::format("must be a multiple of n_head ({}), not {}.",
                                            options_.n_head, options_.n_embd));
  }
  transformer_ = std::make_shared<detail::Transformer>(*this, options_);
}

at::Tensor Gpt::forward(const at::Tensor& tokens) {
  if (tokens.dim() != 2 || tokens.is_floating_point()) {
    throw InputError(
        "Gpt takes 'x' as integer tokens of shape [batch, length], as TextData gives them.");
  }
  if (tokens.size(1) > options_.block_size) {
    throw OptionError("model.block_size",
                      fmt::format("is {}, but the data's blocks hold {} tokens. Raise it, or "
                                  "lower the data's block_size.",
                                  options_.block_size, tokens.size(1)));
  }
  return transformer_->logits(tokens, is_training() ? options_.dropout : 0);
}

Loss Gpt::logged_loss(const Batch& batch, const std::string& name) {
  const at::Tensor targets = batch["y"].flatten();
  const auto tokens = targets.ne(TextData::kIgnoredTarget).sum().item<int64_t>();
  if (tokens == 0) return {};
  if (const auto highest = at::maximum(batch["x"].max(), targets.max()).item<int64_t>();
      highest >= options_.vocab_size) {
    throw OptionError(
        "model.vocab_size",
        fmt::format("is {}, but the data holds the token {}. Raise it; bytes need 256.",
                    options_.vocab_size, highest));
  }
  const at::Tensor loss = at::cross_entropy_loss(forward(batch["x"]).flatten(0, 1), targets);
  log(name, loss, {.prog_bar = name != "train_loss", .batch_size = tokens});
  return {loss, tokens};
}

Loss Gpt::training_step(const Batch& batch, int64_t /*index*/) {
  return logged_loss(batch, "train_loss");
}
void Gpt::validation_step(const Batch& batch, int64_t /*index*/) { logged_loss(batch, "val_loss"); }
void Gpt::test_step(const Batch& batch, int64_t /*index*/) { logged_loss(batch, "test_loss"); }

at::Tensor Gpt::sample_next(const at::Tensor& logits) const {
  if (options_.temperature == 0) return logits.argmax(1, /*keepdim=*/true);
  const auto [likeliest, tokens] =
      logits.topk(std::min(options_.top_k.value_or(logits.size(1)), logits.size(1)));
  const at::Tensor chances = likeliest.to(at::kDouble).div(options_.temperature).softmax(1);
  return tokens.gather(1, chances.multinomial(1));
}

Batch Gpt::predict_step(const Batch& batch, int64_t /*index*/) {
  at::Tensor tokens = batch["x"];
  for (int64_t made = 0; made < options_.max_new_tokens; ++made) {
    const at::Tensor logits = forward(tokens.slice(1, -options_.block_size)).select(1, -1);
    tokens = at::cat({tokens, sample_next(logits)}, 1);
  }
  return {{"tokens", tokens}};
}

std::vector<ParameterGroup> Gpt::parameter_groups() {
  std::vector<ParameterGroup> groups = {{}, {.weight_decay = 0}};
  for (const at::Tensor& parameter : parameters()) {
    groups[parameter.dim() >= 2 ? 0 : 1].parameters.push_back(parameter);
  }
  return groups;
}

Optimizers Gpt::configure_optimizers() { return std::make_unique<AdamW>(parameter_groups()); }

}  // namespace fulmen
