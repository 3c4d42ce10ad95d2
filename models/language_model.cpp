#include <fmt/format.h>
#include <fulmen/backend/kernels/linear_cross_entropy.h>
#include <fulmen/core/console.h>
#include <fulmen/data/text/text_data.h>
#include <fulmen/models/language_model.h>
#include <fulmen/optim/adam.h>

namespace fulmen {

void SamplingOptions::describe(Schema& schema) {
  schema.field("max_new_tokens", max_new_tokens, "Tokens to sample in prediction").min(1);
  schema
      .field("temperature", temperature, "Higher samples more freely; 0 takes the likeliest token")
      .min(0);
  schema.field("top_k", top_k, "Sample only from this many of the likeliest tokens").min(1);
}

namespace detail {
namespace {

at::Tensor as_integers(const at::Tensor& tokens) {
  at::Tensor whole = tokens.to(at::kLong);
  // 16 bits may have rounded one token to another.
  if (tokens.is_floating_point() &&
      (tokens.element_size() == 2 || (tokens.is_cpu() && tokens.ne(whole).any().item<bool>())))
    throw InputError("a language model's tokens must be whole numbers. Save them as integers.");
  return whole;
}

}  // namespace

LanguageModel::LanguageModel(int64_t vocab_size, int64_t context_size,
                             const SamplingOptions& sampling, const MetricSetOptions& scores)
    : vocab_size_(vocab_size), context_size_(context_size), sampling_(sampling), metrics_(scores) {
  warn_if_unused(sampling.top_k && sampling.temperature == 0, "model.top_k",
                 "at a temperature of 0");
}

void LanguageModel::check_vocabulary(const at::Tensor& tokens) const {
  const auto [lowest, highest] = tokens.aminmax();
  if (lowest.item<int64_t>() < 0)
    throw InputError(
        fmt::format("the data holds the token {}. Number tokens from 0.", lowest.item<int64_t>()));
  if (highest.item<int64_t>() >= vocab_size_) {
    throw OptionError(
        "model.vocab_size",
        fmt::format(
            "is {}, but the data holds the token {}. Raise it to the tokenizer's; bytes need 256.",
            vocab_size_, highest.item<int64_t>()));
  }
}

void LanguageModel::check_original_input(const Batch& batch) const {
  if (!batch["x"].is_cpu()) check_vocabulary(as_integers(batch.on_host("x")));
}

LanguageModel::OutputLayer LanguageModel::run_to_output_layer(const at::Tensor& tokens) {
  if (tokens.dim() != 2)
    throw InputError(
        "a language model takes 'x' as tokens of shape [batch, length], as TextData gives them.");
  // On a GPU this check would make the host wait, so the steps check the host's copy instead.
  if (tokens.is_cpu()) check_vocabulary(tokens);
  return output_layer(as_integers(tokens));
}

at::Tensor LanguageModel::forward(const at::Tensor& tokens) {
  const auto [input, weight, bias] = run_to_output_layer(tokens);
  return at::linear(input, weight, bias);
}

Loss LanguageModel::logged_loss(const Batch& batch, const std::string& split) {
  check_original_input(batch);
  const at::Tensor targets = as_integers(batch.on_host("y").flatten());
  const auto tokens = targets.ne(TextData::kIgnoredTarget).sum().item<int64_t>();
  if (tokens == 0) return {};
  check_vocabulary(targets.masked_fill(targets.eq(TextData::kIgnoredTarget), 0));
  if (targets.numel() != batch["x"].numel())
    throw InputError("a language model takes 'y' as one token for each in 'x'.");
  const OutputLayer layer = run_to_output_layer(batch["x"]);
  const at::Tensor labels = batch["y"].to(at::kLong);
  const at::Tensor loss = linear_cross_entropy(layer.input, layer.weight, labels, {layer.bias});
  log(split + "_loss", loss, {.prog_bar = split != "train", .batch_size = tokens});
  if (metrics_.has_any(split)) log_metrics(layer, labels, split);
  return {loss, tokens};
}

// A few tokens at a time, since the logits of a whole batch may not fit.
void LanguageModel::log_metrics(const OutputLayer& layer, const at::Tensor& targets,
                                const std::string& split) {
  constexpr int64_t kLogitsAtATime = int64_t{1} << 24U;
  const c10::NoGradGuard no_grad;
  const int64_t rows = std::max<int64_t>(kLogitsAtATime / vocab_size_, 1);
  const std::vector<at::Tensor> inputs = layer.input.flatten(0, -2).split(rows);
  const std::vector<at::Tensor> labels = targets.flatten().split(rows);
  for (size_t part = 0; part < inputs.size(); ++part)
    metrics_.log(*this, split, at::linear(inputs[part], layer.weight, layer.bias), labels[part]);
}

Loss LanguageModel::training_step(const Batch& batch, int64_t /*index*/) {
  return logged_loss(batch, "train");
}
void LanguageModel::validation_step(const Batch& batch, int64_t /*index*/) {
  logged_loss(batch, "val");
}
void LanguageModel::test_step(const Batch& batch, int64_t /*index*/) { logged_loss(batch, "test"); }

at::Tensor LanguageModel::sample_next(const at::Tensor& scores) const {
  if (sampling_.temperature == 0) return scores.argmax(1, /*keepdim=*/true);
  const auto [likeliest, tokens] =
      scores.topk(std::min(sampling_.top_k.value_or(scores.size(1)), scores.size(1)));
  const at::Tensor chances = likeliest.to(at::kDouble).div(sampling_.temperature).softmax(1);
  return tokens.gather(1, chances.multinomial(1));
}

Batch LanguageModel::predict_step(const Batch& batch, int64_t /*index*/) {
  check_original_input(batch);
  at::Tensor tokens = batch["x"];
  for (int64_t made = 0; made < sampling_.max_new_tokens; ++made) {
    const at::Tensor scores = forward(tokens.slice(1, -context_size_)).select(1, -1);
    tokens = at::cat({tokens, sample_next(scores)}, 1);
  }
  return {{"tokens", tokens}};
}

std::vector<ParameterGroup> LanguageModel::parameter_groups() {
  std::vector<ParameterGroup> groups = {{}, {.weight_decay = 0}};
  for (const at::Tensor& parameter : parameters()) {
    groups[parameter.dim() >= 2 ? 0 : 1].parameters.push_back(parameter);
  }
  return groups;
}

Optimizers LanguageModel::configure_optimizers() {
  return std::make_unique<AdamW>(parameter_groups());
}

}  // namespace detail
}  // namespace fulmen
