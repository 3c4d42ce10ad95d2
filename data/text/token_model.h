#pragma once

#include <fulmen/data/text/vocabulary.h>

#include <array>
#include <span>

namespace fulmen::detail {

/// Cuts text into words, and words into tokens.
class TokenModel {
 public:
  virtual ~TokenModel() = default;

  /// Adds the tokens of the words that end within the first `limit` bytes, and returns the bytes
  /// that they cover.
  virtual size_t encode(std::string_view text, size_t limit, std::vector<int32_t>& ids) = 0;
  /// Adds a token to a text that is being decoded.
  virtual void append(std::string_view token, std::string& text) const { text += token; }
};

/// Tokens that are found in a text as they stand, such as "<|endoftext|>".
class AddedTokens {
 public:
  void add(const Vocabulary::Token& token);
  /// Where the first of them starts, and the longest there; or the text's size and null.
  std::pair<size_t, const Vocabulary::Token*> find_in(std::string_view text) const;
  size_t longest() const { return longest_; }

 private:
  /// By their first byte, and longest first.
  std::array<std::vector<Vocabulary::Token>, 256> tokens_;
  size_t longest_ = 0;
};

}  // namespace fulmen::detail
