#pragma once

#include <fulmen/data/text/text_corpus.h>
#include <fulmen/data/text/tokenizer.h>

namespace fulmen::detail {

/// A corpus in a tokenizer's tokens. They are kept in a temporary file, so that a text of any size
/// takes little memory.
class TokenizedCorpus : public TokenSource {
 public:
  TokenizedCorpus(const TextCorpus& text, Tokenizer& tokenizer);

  int64_t size() const override { return size_; }
  void read(int64_t offset, std::span<int64_t> tokens) const override;

 private:
  int64_t size_ = 0;
  std::unique_ptr<MappedFile> ids_;
};

}  // namespace fulmen::detail
