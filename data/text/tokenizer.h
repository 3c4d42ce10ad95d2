#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/data/fixed_options.h>
#include <fulmen/data/text/token_model.h>

#include <memory>
#include <unordered_map>
#include <unordered_set>

namespace fulmen::detail {

/// A Hugging Face tokenizer of GPT-2's or BERT's kind. It is for one thread at a time.
class Tokenizer {
 public:
  /// From a folder, or from the `tokenizer.json` in one. Throws InputError.
  explicit Tokenizer(const std::filesystem::path& path);

  /// Adds the text's tokens to `ids`, and returns the bytes that they cover. If `more_follows`,
  /// that is not all: the end is left for the next call, as far as later text could change its
  /// tokens.
  size_t encode(std::string_view text, bool more_follows, std::vector<int32_t>& ids);
  /// With no special token added.
  std::vector<int32_t> encode(std::string_view text);
  /// Safe to print. An id that is no token gives U+FFFD.
  std::string decode(const at::Tensor& tokens) const;
  /// As transformers' `decode(ids, skip_special_tokens=...)`, so with any control characters.
  std::string decode(const at::Tensor& tokens, bool skips_special) const;

  /// What the model wants around one text, or around a pair. Throws InputError if that is unknown.
  const Pipeline::Template& template_for(bool is_pair) const;
  const Vocabulary::Roles& roles() const { return roles_; }
  /// A hash of all that decides the ids. It does not depend on how the files are written.
  uint64_t checksum() const { return checksum_; }

 private:
  std::unique_ptr<TokenModel> model_;
  AddedTokens added_;
  std::unordered_map<int64_t, std::string> bytes_of_id_;
  std::unordered_set<int64_t> special_;
  Pipeline pipeline_;
  Vocabulary::Roles roles_;
  uint64_t checksum_ = 0;
};

/// Null stands for bytes as tokens.
FixedOption tokenizer_option(const Tokenizer* tokenizer);

}  // namespace fulmen::detail
