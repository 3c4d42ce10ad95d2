#include <fulmen/models/lstm.h>

namespace fulmen {

void LstmOptions::describe(Schema& schema) {
  schema.field("vocab_size", vocab_size, "Different tokens; 256 for bytes").min(1);
  schema.field("embedding_size", embedding_size, "Width of a token's embedding").min(1);
  schema.field("hidden_size", hidden_size, "Width of the state").min(1);
  schema.field("num_layers", num_layers, "Stacked LSTM layers").min(1);
  schema.field("dropout", dropout, "Dropout probability after each layer").min(0).below(1);
  schema.field("context_size", context_size, "Tokens that sampling looks back over").min(1);
  sampling.describe(schema);
  scores.describe(schema);
}

Lstm::Lstm(const Options& options)
    : LanguageModel(options.vocab_size, options.context_size, options.sampling, options.scores),
      options_(checked(options, "model")),
      embedding_(register_module("embedding",
                                 torch::nn::Embedding(options.vocab_size, options.embedding_size))),
      lstm_(register_module(
          "lstm",
          torch::nn::LSTM(torch::nn::LSTMOptions(options.embedding_size, options.hidden_size)
                              .num_layers(options.num_layers)
                              .dropout(options.num_layers > 1 ? options.dropout : 0)
                              .batch_first(true)))),
      output_(
          register_module("output", torch::nn::Linear(options.hidden_size, options.vocab_size))) {}

Lstm::OutputLayer Lstm::output_layer(const at::Tensor& tokens) {
  const at::Tensor states = std::get<0>(lstm_->forward(embedding_->forward(tokens)));
  return {at::dropout(states, options_.dropout, is_training()), output_->weight, output_->bias};
}

}  // namespace fulmen
