#include <fulmen/data/text/characters.h>
#include <fulmen/data/text/stages.h>

namespace fulmen::detail {
namespace {

// Cuts some of the added tokens out of a text.
class TokenFinder {
 public:
  TokenFinder(std::vector<AddedToken> tokens, bool splits_special, PieceEncoder next)
      : splits_special_(splits_special), next_(std::move(next)) {
    std::ranges::stable_sort(tokens, std::greater(),
                             [](const AddedToken& token) { return token.text.size(); });
    for (AddedToken& token : tokens) {
      if (!token.text.empty()) tokens_[static_cast<uint8_t>(token.text[0])].push_back(token);
    }
  }

  void operator()(TextPiece piece, std::vector<int32_t>& ids) const {
    const std::string_view text = piece.text;
    size_t done = 0;
    const auto pass_on = [&](size_t end) {
      if (end > done) next_({text.substr(done, end - done), piece.is_first && done == 0}, ids);
    };
    for (size_t place = 0; place < text.size();) {
      const AddedToken* token = longest_at(text.substr(place));
      place += token != nullptr ? token->text.size() : 1;
      if (token == nullptr) continue;
      const std::string_view before = text.substr(0, place - token->text.size());
      const std::string_view after = text.substr(place);
      if (!counts(*token, before, after)) continue;
      pass_on((token->takes_space_before ? without_space_after(before) : before).size());
      ids.push_back(token->id);
      done = text.size() - (token->takes_space_after ? without_space_before(after) : after).size();
    }
    pass_on(text.size());
  }

 private:
  const AddedToken* longest_at(std::string_view text) const {
    for (const AddedToken& token : tokens_[static_cast<uint8_t>(text.front())]) {
      if (text.starts_with(token.text)) return &token;
    }
    return nullptr;
  }

  bool counts(const AddedToken& token, std::string_view before, std::string_view after) const {
    if (splits_special_ && token.is_special) return false;
    if (!token.is_whole_word) return true;
    return (before.empty() || !is_word_character(take_last_character(before))) &&
           (after.empty() || !is_word_character(take_character(after)));
  }

  // By their first byte, and longest first.
  std::vector<std::vector<AddedToken>> tokens_{256};
  bool splits_special_;
  PieceEncoder next_;
};

// Once the normalizer has removed a text's first character, what is left is not at its start.
bool keeps_start(const Normalizer& normalize, std::string_view text) {
  return normalize(std::string(take_letter(text)) + "x") != normalize("x");
}

}  // namespace

PieceEncoder with_added_tokens(const TokenizerSpec& spec, PieceEncoder next) {
  const Normalizer normalize = make_normalizer(spec.normalizer);
  std::vector<AddedToken> plain;
  std::vector<AddedToken> normalized;
  for (AddedToken token : spec.vocabulary.added()) {
    if (token.is_normalized && normalize) token.text = normalize(token.text);
    (token.is_normalized ? normalized : plain).push_back(token);
  }
  const auto find = [&](const std::vector<AddedToken>& tokens) {
    if (!tokens.empty()) next = TokenFinder(tokens, spec.splits_special_tokens, std::move(next));
  };
  find(normalized);
  if (normalize) {
    next = [normalize, rest = std::move(next)](TextPiece piece, std::vector<int32_t>& ids) {
      const std::string text = normalize(piece.text);
      if (!text.empty()) rest({text, piece.is_first && keeps_start(normalize, piece.text)}, ids);
    };
  }
  find(plain);
  return next;
}

}  // namespace fulmen::detail
