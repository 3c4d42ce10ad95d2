#include <fmt/format.h>
#include <fulmen/core/refusal.h>
#include <fulmen/data/text/text_data.h>
#include <fulmen/models/gpt.h>
#include <fulmen/models/gpt2_folder.h>
#include <fulmen/models/transformer.h>
#include <fulmen/trainer/weights.h>

namespace fulmen {
namespace {

detail::GptShape shape_of(const GptOptions& options) {
  detail::GptShape shape =
      options.pretrained ? detail::read_gpt2_shape(*options.pretrained) : detail::GptShape();
  const auto take = [&](const char* name, const auto& given, auto& value) {
    if (options.pretrained && given && given != value) {
      throw OptionError(name, fmt::format("is {}, but the pretrained model's is {}. Leave it out.",
                                          *given, value));
    }
    if (given) value = *given;
  };
  take("vocab_size", options.vocab_size, shape.vocab_size);
  take("n_layer", options.n_layer, shape.n_layer);
  take("n_head", options.n_head, shape.n_head);
  take("n_embd", options.n_embd, shape.n_embd);
  take("activation", options.activation, shape.activation);
  take("bias", std::optional(options.bias), shape.bias);
  // A pretrained model may be held to a shorter context, and keeps all its positions.
  if (!options.pretrained || options.block_size > shape.n_positions)
    take("block_size", options.block_size, shape.n_positions);
  if (!options.pretrained && __builtin_mul_overflow(shape.n_embd, 4, &shape.n_inner))
    throw OptionError("n_embd", "is too large. Lower it.");
  shape.dropout = options.dropout;
  if (shape.n_embd % shape.n_head == 0) return shape;
  throw OptionError("n_embd", fmt::format("must be a multiple of n_head ({}), not {}.",
                                          shape.n_head, shape.n_embd));
}

}  // namespace

void GptOptions::describe(Schema& schema) {
  schema.field("pretrained", pretrained,
               "A Hugging Face GPT-2 folder, which gives the first weights and the sizes below");
  schema.field("vocab_size", vocab_size, "Different tokens; unless pretrained, 256 for bytes")
      .min(1);
  schema.field("block_size", block_size, "The longest context; unless pretrained, 64").min(1);
  schema.field("n_layer", n_layer, "Transformer blocks; unless pretrained, 4").min(1);
  schema.field("n_head", n_head, "Attention heads; unless pretrained, 4").min(1);
  schema.field("n_embd", n_embd, "Width of the embeddings; unless pretrained, 128").min(1);
  schema.field("dropout", dropout, "Dropout probability, whatever a pretrained model's was")
      .min(0)
      .below(1);
  schema.field("bias", bias, "Give linear layers and norms a bias");
  schema
      .field("activation", activation,
             "GELU with tanh, which is the default unless pretrained, or the exact one")
      .one_of({"gelu_new", "gelu"});
  sampling.describe(schema);
  scores.describe(schema);
}

Gpt::Gpt(const Options& options) : Gpt(options, shape_of(checked(options, "model"))) {}

Gpt::Gpt(const Options& options, const detail::GptShape& shape)
    : LanguageModel(shape.vocab_size, options.block_size.value_or(shape.n_positions),
                    options.sampling, options.scores),
      pretrained_(options.pretrained),
      shape_(shape),
      block_size_(options.block_size.value_or(shape.n_positions)),
      transformer_(std::make_shared<detail::Transformer>(*this, shape)) {
  if (!pretrained_) return;
  const std::filesystem::path file = detail::gpt2_weights_file(*pretrained_);
  load_weights(*this, detail::read_gpt2_weights(file), file);
}

void Gpt::setup(Context& context, Stage /*stage*/) {
  const auto* text = dynamic_cast<const TextData*>(&context.data());
  if (text == nullptr || text->options().tokenizer || !pretrained_ || shape_.vocab_size <= 256)
    return;
  detail::refuse_unless_saved(
      "Gpt", fmt::format("the data's tokens are bytes, and the pretrained model knows others. Set "
                         "data.tokenizer to {}.",
                         pretrained_->string()));
}

void Gpt::save_pretrained(const std::filesystem::path& folder) const {
  detail::write_gpt2_folder(folder, shape_, detail::weights_of(*this), pretrained_);
}

Gpt::OutputLayer Gpt::output_layer(const at::Tensor& tokens) {
  if (tokens.size(1) > block_size_) {
    throw OptionError("model.block_size",
                      fmt::format("is {}, but the data's blocks hold {} tokens. Raise it, or lower "
                                  "the data's block_size.",
                                  block_size_, tokens.size(1)));
  }
  return {transformer_->features(tokens, is_training() ? shape_.dropout : 0),
          transformer_->embedding()};
}

}  // namespace fulmen
