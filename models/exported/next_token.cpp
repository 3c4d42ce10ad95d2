#include <ATen/ATen.h>
#include <fulmen/core/error.h>
#include <fulmen/models/exported/next_token.h>

#include <cmath>
#include <set>
#include <span>

namespace fulmen::detail {
namespace {

// The tokens that would complete a run of `size` that the text has already.
std::vector<int64_t> repeating_tokens(std::span<const int64_t> tokens, size_t size) {
  std::vector<int64_t> found;
  for (size_t start = 0; size > 0 && start + size <= tokens.size(); ++start) {
    if (std::ranges::equal(tokens.subspan(start, size - 1), tokens.last(size - 1)))
      found.push_back(tokens[start + size - 1]);
  }
  return found;
}

// In the order of transformers' logits processors.
void apply_rules(std::span<float> scores, const Decoded& text, const GenerationConfig& config) {
  const auto set = [&](const std::vector<int64_t>& tokens, float score) {
    for (const int64_t token : tokens) {
      if (token >= 0 && token < std::ssize(scores)) scores[token] = score;
    }
  };
  const auto force = [&](const std::vector<int64_t>& tokens) {
    if (!tokens.empty()) std::ranges::fill(scores, -HUGE_VALF);
    set(tokens, 0);
  };
  const int64_t length = std::ssize(text.tokens);
  if (const auto penalty = static_cast<float>(config.repetition_penalty); penalty != 1) {
    for (const int64_t token : std::set(text.tokens.begin(), text.tokens.end())) {
      if (token >= std::ssize(scores)) continue;
      scores[token] = scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty;
    }
  }
  set(repeating_tokens(text.tokens, config.no_repeat_ngram_size), -HUGE_VALF);
  if (length < (config.min_new_tokens > 0 ? text.given + config.min_new_tokens : config.min_length))
    set(config.ends, -HUGE_VALF);
  if (length == 1) force(config.forced_first);
  if (length == text.most - 1) force(config.forced_last);
  set(config.suppressed, -HUGE_VALF);
  const bool has_forced_first = text.given == 1 && !config.forced_first.empty();
  if (length == text.given + (has_forced_first ? 1 : 0)) set(config.suppressed_first, -HUGE_VALF);
}

int64_t sampled_token(const at::Tensor& scores, const GenerationConfig& config) {
  const int64_t count = scores.numel();
  const auto [likeliest, tokens] =
      scores.topk(config.top_k > 0 ? std::min(config.top_k, count) : count);
  const at::Tensor chances = likeliest.to(at::kDouble).div(config.temperature).softmax(0);
  // A token is kept unless the likelier ones have reached top_p without it.
  const at::Tensor kept = chances.masked_fill((chances.cumsum(0) - chances).ge(config.top_p), 0);
  return tokens[kept.multinomial(1).item<int64_t>()].item<int64_t>();
}

}  // namespace

int64_t next_token(const at::Tensor& logits, const Decoded& text, const GenerationConfig& config) {
  const at::Tensor own = logits.flatten().to(at::device(c10::kCPU).dtype(at::kFloat),
                                             /*non_blocking=*/false, /*copy=*/true);
  const std::span scores(own.data_ptr<float>(), own.numel());
  if (std::ranges::any_of(scores, [](float score) { return !(score < HUGE_VALF); }))
    throw Error("the model's logits are not finite, so it cannot answer. Check its weights.");
  apply_rules(scores, text, config);
  return config.samples ? sampled_token(own, config)
                        : std::ranges::max_element(scores) - scores.begin();
}

}  // namespace fulmen::detail
