#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/models/exported/generation.h>
#include <fulmen/models/exported/next_token.h>

namespace fulmen::detail {

Generator::Generator(Network& network, const GenerationOptions& options)
    : network_(network), config_(network.manifest().generation.value()) {
  config_.max_new_tokens = options.max_new_tokens.value_or(config_.max_new_tokens);
  config_.temperature = options.temperature.value_or(config_.temperature);
  config_.top_k = options.top_k.value_or(config_.top_k);
  config_.top_p = options.top_p.value_or(config_.top_p);
  config_.repetition_penalty = options.repetition_penalty.value_or(config_.repetition_penalty);
  const bool is_chosen = options.temperature || options.top_k || options.top_p;
  config_.samples = (config_.samples || is_chosen) && config_.temperature > 0;
  if (is_chosen) config_.unsupported.clear();
  warn_if_unused(!config_.samples && (options.top_k || options.top_p), "model.top_k or top_p",
                 "at a temperature of 0");
}

int64_t Generator::most_tokens(int64_t given, int64_t index) const {
  constexpr int64_t kUsualNewTokens = 256;
  if (config_.positions && given > *config_.positions) {
    throw InputError(network_.message(
        fmt::format("prompt number {} has {} tokens, and the model takes {}. Shorten it.",
                    index + 1, given, *config_.positions)));
  }
  int64_t most = given + config_.max_new_tokens;
  if (config_.max_new_tokens == 0)
    most = config_.max_length > given ? config_.max_length : given + kUsualNewTokens;
  // The last token is not read again.
  return std::min(most, config_.positions.value_or(most) + 1);
}

at::Tensor Generator::answer(const at::Tensor& prompt, const std::vector<int64_t>& end,
                             int64_t index) {
  if (!config_.unsupported.empty()) {
    throw OptionError(
        "model.temperature",
        fmt::format("is needed: the model's generation_config sets {}, which fulmen lacks. Set it "
                    "to 0 to take the likeliest tokens instead, or higher to sample.",
                    fmt::join(config_.unsupported, ", ")));
  }
  const at::Tensor given = prompt.to(at::kLong).contiguous();
  Decoded text{{config_.decoder_start}};
  if (!network_.manifest().is_encoder_decoder)
    text.tokens.assign(given.const_data_ptr<int64_t>(),
                       given.const_data_ptr<int64_t>() + given.numel());
  text.given = std::ssize(text.tokens);
  text.most = most_tokens(text.given, index);
  const auto new_tokens = [&] { return at::IntArrayRef(text.tokens).slice(text.given); };
  const auto without_last = [&](size_t count) {
    return at::tensor(new_tokens().slice(0, new_tokens().size() - count), at::kLong).unsqueeze(0);
  };

  Batch state = network_.run("start", {{"input_ids", given}}).tensors;
  while (true) {
    const int64_t token = text.tokens.emplace_back(next_token(state["logits"], text, config_));
    if (!end.empty() && end.size() <= new_tokens().size() &&
        new_tokens().slice(new_tokens().size() - end.size()).equals(end))
      return without_last(end.size());
    if (std::ranges::count(config_.ends, token) > 0) return without_last(1);
    if (std::ssize(text.tokens) >= text.most) break;
    state.set("input_ids", at::full({1, 1}, token, at::kLong));
    for (const Network::Results next = network_.run("next", state);
         const auto& [name, tensor] : next.tensors)
      state.set(name, tensor);
  }
  if (!std::exchange(has_told_of_cut_, true)) {
    note(fmt::format(
        "note: an answer was cut off after {} tokens, by {}.", new_tokens().size(),
        text.most - 1 == config_.positions ? "the model's longest text" : "model.max_new_tokens"));
  }
  return without_last(0);
}

}  // namespace fulmen::detail
