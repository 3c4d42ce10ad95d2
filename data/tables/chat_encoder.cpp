#include <ATen/ops/tensor.h>
#include <fulmen/data/fingerprint.h>
#include <fulmen/data/tables/chat_encoder.h>
#include <fulmen/data/text/text_data.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// Finds places in a text among its tokens, by tokenizing the text up to there.
class TokenLocator {
 public:
  struct Place {
    /// The tokens that end at the place or before it.
    size_t tokens;
    /// The next token has text from both sides.
    bool is_within_token = false;
  };

  TokenLocator(Tokenizer& tokenizer, std::string_view text, std::span<const int32_t> ids)
      : tokenizer_(tokenizer), text_(text), ids_(ids) {}

  Place find(size_t byte) {
    if (byte < known_byte_) known_byte_ = known_token_ = 0;
    const std::vector<int32_t> piece =
        tokenizer_.encode(text_.substr(known_byte_, byte - known_byte_));
    const std::span<const int32_t> rest = ids_.subspan(known_token_);
    size_t same = std::ranges::mismatch(piece, rest).in1 - piece.begin();
    if (same == piece.size()) {
      known_byte_ = byte;
      return {known_token_ += same};
    }
    // Some tokenizers treat the start of a text in a way of their own.
    if (same == 0 && known_byte_ > 0) {
      known_byte_ = known_token_ = 0;
      return find(byte);
    }
    // The text that follows has changed the last tokens, so their texts must tell.
    const size_t from = same > 0 ? same - 1 : 0;
    const std::string before = text_of(std::span(piece).subspan(from));
    const auto text_up_to = [&](size_t end) { return text_of(rest.subspan(from, end - from)); };
    while (same < rest.size() && before.starts_with(text_up_to(same + 1))) ++same;
    return {known_token_ + same, same < rest.size() && text_up_to(same) != before};
  }

 private:
  std::string text_of(std::span<const int32_t> ids) const {
    return tokenizer_.decode(at::tensor(at::ArrayRef(ids.data(), ids.size())),
                             /*skips_special=*/false);
  }

  Tokenizer& tokenizer_;
  std::string_view text_;
  std::span<const int32_t> ids_;
  /// The latest place between two tokens. Starting from it keeps the time linear.
  size_t known_byte_ = 0;
  size_t known_token_ = 0;
};

}  // namespace

ChatEncoder::ChatEncoder(Tokenizer& tokenizer, TemplateSources sources, ChatJson variables)
    : tokenizer_(tokenizer),
      sources_(std::move(sources)),
      variables_(std::move(variables)),
      usual_(ChatTemplate(sources_.at("default"), variables_)) {}

const AnswerFinder& ChatEncoder::finder_for(const Chat& chat) {
  if (chat.tools.is_null() || !sources_.contains("tool_use")) return usual_;
  if (!for_tools_) for_tools_.emplace(ChatTemplate(sources_.at("tool_use"), variables_));
  return *for_tools_;
}

ChatEncoder::Labelled ChatEncoder::encode(const Chat& chat) {
  const AnswerFinder& finder = finder_for(chat);
  const jinja::Text text =
      finder.chat_template().render(chat, chat.turns.size(), /*adds_generation_prompt=*/false);
  std::vector<int32_t> ids = tokenizer_.encode(text.bytes());
  std::vector<int32_t> labels(ids.size(), TextData::kIgnoredTarget);
  TokenLocator locator(tokenizer_, text.bytes(), ids);
  for (const AnswerFinder::Span& span : finder.answers_in(chat, text)) {
    if (span.begin == span.end) continue;
    const size_t first = locator.find(span.begin).tokens;
    const auto [whole, has_more] = locator.find(span.end);
    for (size_t token = first; token < whole + (has_more ? 1 : 0); ++token)
      labels[token] = ids[token];
  }
  return {std::move(ids), std::move(labels)};
}

std::vector<int32_t> ChatEncoder::encode_prompt(const Chat& chat) {
  if (chat.prompt_size() == 0) throw InputError("the chat has no turn to answer. Give it one.");
  const ChatTemplate& chat_template = finder_for(chat).chat_template();
  return tokenizer_.encode(
      chat_template.render(chat, chat.prompt_size(), /*adds_generation_prompt=*/true).bytes());
}

uint64_t ChatEncoder::checksum() const {
  uint64_t hash = 0;
  for (const auto& [name, source] : sources_) {
    // Jinja ignores it.
    const size_t last_break = source.text.ends_with('\n') ? 1 : 0;
    hash = fingerprint(source.text.substr(0, source.text.size() - last_break),
                       fingerprint(name, hash));
  }
  return hash;
}

}  // namespace fulmen::detail
