#pragma once

#include <fulmen/data/text/token_model.h>
#include <fulmen/data/text/word_splitter.h>

#include <unordered_map>

namespace fulmen::detail {

/// Byte-level BPE, as in GPT-2.
class BytePairs final : public TokenModel {
 public:
  /// Throws InputError.
  explicit BytePairs(const Vocabulary& vocabulary);

  size_t encode(std::string_view text, size_t limit, std::vector<int32_t>& ids) override;

 private:
  static constexpr int32_t kNoToken = -1;
  struct Merge {
    int32_t rank;
    int32_t result;
  };

  static uint64_t pair_of(int32_t left, int32_t right) {
    return static_cast<uint64_t>(left) << 32U | static_cast<uint32_t>(right);
  }
  const Merge* merge_of(int32_t left, int32_t right) const;
  std::vector<int32_t> merged(std::string_view given) const;
  void encode_word(std::string_view word, std::vector<int32_t>& ids);

  WordSplitter splitter_;
  std::array<int32_t, 256> byte_ids_{};
  std::unordered_map<uint64_t, Merge> merges_;
  std::unordered_map<std::string, std::vector<int32_t>> known_words_;
};

}  // namespace fulmen::detail
