#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/data/fixed_options.h>
#include <fulmen/data/text/pipeline.h>
#include <fulmen/data/text/tokenizer_writer.h>
#include <fulmen/data/text/vocabulary.h>

#include <memory>

namespace fulmen::detail {

/// A Hugging Face tokenizer. It is for one thread at a time.
class Tokenizer {
 public:
  /// From a folder, as transformers reads it, or from a `tokenizer.json`, as `tokenizers` does.
  /// Throws InputError.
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

  /// What the model wants around one text, or around a pair.
  const Pipeline::Template& template_for(bool is_pair) const;
  const Pipeline& pipeline() const;
  const Vocabulary::Roles& roles() const;
  /// A hash of all that decides the ids. It does not depend on how the files are written.
  uint64_t checksum() const;

 private:
  struct Stages;

  std::shared_ptr<Stages> stages_;
};

/// Null stands for bytes as tokens.
FixedOption tokenizer_option(const Tokenizer* tokenizer);

}  // namespace fulmen::detail
