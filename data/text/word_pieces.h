#pragma once

#include <fulmen/data/text/token_model.h>

#include <unordered_map>

namespace fulmen::detail {

/// BERT's tokenizer: its normalizer, its cuts at spaces and punctuation, and WordPiece.
class WordPieces final : public TokenModel {
 public:
  /// Throws InputError.
  explicit WordPieces(const Vocabulary& vocabulary);

  size_t encode(std::string_view text, size_t limit, std::vector<int32_t>& ids) override;
  void append(std::string_view token, std::string& text) const override;

 private:
  std::string normalized(std::string_view text) const;
  void encode_words(std::string_view text, std::vector<int32_t>& ids) const;
  void encode_word(std::string_view word, std::vector<int32_t>& ids) const;

  Pipeline::WordPiece settings_;
  std::unordered_map<std::string, int32_t> ids_;
  int32_t unknown_ = 0;
  /// Those that are looked for in the normalized text.
  AddedTokens added_;
};

}  // namespace fulmen::detail
