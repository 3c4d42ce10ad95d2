#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace fulmen::detail {

/// The stages of a `tokenizer.json`, of those that fulmen has.
struct Pipeline {
  /// Whether a Digits stage cuts numbers off before ByteLevel cuts words.
  enum class Digits : uint8_t { joined, apart, individual };
  /// BertNormalizer, BertPreTokenizer and WordPiece.
  struct WordPiece {
    bool cleans_text = false;
    bool splits_chinese = false;
    bool lowercases = false;
    /// Unset, it goes with `lowercases`.
    std::optional<bool> strips_accents;
    std::string unknown;
    std::string prefix;
    int64_t most_letters = 0;
  };
  /// A special token, or the place of a text.
  struct Part {
    static constexpr int32_t kFirstText = -1;
    static constexpr int32_t kSecondText = -2;

    int32_t id;
    int32_t type_id = 0;
  };
  using Template = std::vector<Part>;

  Digits digits = Digits::joined;
  /// Unset for byte-level BPE.
  std::optional<WordPiece> word_piece;
  Template single = {{Part::kFirstText}};
  Template pair = {{Part::kFirstText}, {Part::kSecondText, 1}};
  /// Set if `single` and `pair` could not be read. `TextData` needs neither, so it is no error yet.
  std::string post_processor_problem;
};

}  // namespace fulmen::detail
