#include <fmt/format.h>
#include <fulmen/models/gpt.h>
#include <fulmen/models/transformer.h>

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
  sampling.describe(schema);
}

Gpt::Gpt(const Options& options)
    : LanguageModel(options.vocab_size, options.block_size, options.sampling),
      options_(checked(options, "model")) {
  if (options_.n_embd % options_.n_head != 0) {
    throw OptionError("n_embd", fmt::format("must be a multiple of n_head ({}), not {}.",
                                            options_.n_head, options_.n_embd));
  }
  transformer_ = std::make_shared<detail::Transformer>(*this, options_);
}

at::Tensor Gpt::logits(const at::Tensor& tokens) {
  if (tokens.size(1) > options_.block_size) {
    throw OptionError("model.block_size",
                      fmt::format("is {}, but the data's blocks hold {} tokens. Raise it, or lower "
                                  "the data's block_size.",
                                  options_.block_size, tokens.size(1)));
  }
  return transformer_->logits(tokens, is_training() ? options_.dropout : 0);
}

}  // namespace fulmen
