#pragma once

#include <fulmen/data/vocabulary.h>
#include <fulmen/data/word_splitter.h>

#include <array>
#include <span>
#include <unordered_map>

namespace fulmen::detail {

/// Byte-level BPE, as in GPT-2. It is for one thread at a time.
class Tokenizer {
 public:
  /// Throws InputError.
  explicit Tokenizer(const Vocabulary& vocabulary);

  /// Adds the text's tokens to `ids`, and returns the bytes that they cover. If `more_follows`,
  /// that is not all: the end is left for the next call, as far as later text could change its
  /// tokens.
  size_t encode(std::string_view text, bool more_follows, std::vector<int32_t>& ids);
  /// An id that is no token gives U+FFFD.
  std::string decode(std::span<const int64_t> ids) const;

 private:
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  static uint64_t pair_of(int32_t left, int32_t right) {
    return static_cast<uint64_t>(left) << 32U | static_cast<uint32_t>(right);
  }
  const Merge* merge_of(int32_t left, int32_t right) const;
  std::vector<int32_t> merged(std::string_view word) const;
  void encode_word(std::string_view word, std::vector<int32_t>& ids);
  const Vocabulary::Token* added_token_at(std::string_view text) const;

  WordSplitter splitter_;
  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<uint64_t, Merge> merges_;
  std::unordered_map<int64_t, std::string> bytes_of_id_;
  /// By their first byte, and longest first.
  std::array<std::vector<Vocabulary::Token>, 256> added_;
  size_t longest_added_ = 0;
  std::unordered_map<std::string, std::vector<int32_t>> known_words_;
};

}  // namespace fulmen::detail
