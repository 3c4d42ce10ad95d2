#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/progress_note.h>
#include <fulmen/data/text/tokenized_corpus.h>

#include <algorithm>

namespace fulmen::detail {

TokenizedCorpus::TokenizedCorpus(const TextCorpus& text, Tokenizer& tokenizer) {
  constexpr int64_t kPieceSize = 1 << 18;
  const Descriptor file = Descriptor::temporary();
  ProgressNote progress("Tokenizing " + text.path().string(), text.size());
  std::string pending;
  std::vector<int64_t> bytes;
  std::vector<int32_t> ids;
  for (int64_t offset = 0; offset < text.size();) {
    // Ever larger while one word goes on, or each piece would go over all of it again.
    bytes.resize(std::min(kPieceSize + std::ssize(pending), text.size() - offset));
    text.read(offset, bytes);
    offset += std::ssize(bytes);
    progress.advance(bytes.size());
    for (const int64_t byte : bytes) pending += static_cast<char>(byte);
    ids.clear();
    pending.erase(0, tokenizer.encode(pending, /*more_follows=*/offset < text.size(), ids));
    size_ += std::ssize(ids);
    if (file.is_open() &&
        file.write_all({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int32_t)}))
      continue;
    throw Error(
        fmt::format("{}: cannot write its tokens to a temporary file. Set TMPDIR to a folder with "
                    "room for up to four times the text.",
                    text.path().string()));
  }
  if (size_ > 0) ids_ = std::make_unique<MappedFile>(file, MappedFile::Access::scattered);
}

void TokenizedCorpus::read(int64_t offset, std::span<int64_t> tokens) const {
  const auto* ids = reinterpret_cast<const int32_t*>(ids_->bytes().data());
  std::copy_n(ids + offset, tokens.size(), tokens.begin());
}

}  // namespace fulmen::detail
