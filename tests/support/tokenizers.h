#pragma once

#include <fulmen/data/text/text_data.h>
#include <nlohmann/json.hpp>

#include "support/files.h"

namespace fulmen::test {

/// Writes the bytes' tokenizer with these merges added, whose tokens are numbered from 256, and
/// then "<|endoftext|>". In a merge, U+0120 stands for a space.
inline fs::path write_tokenizer(const TempDir& folder, const std::vector<std::string>& merges) {
  TextData(TextDataOptions()).save_tokenizer(folder.path());
  auto ids = nlohmann::json::parse(read_text(folder / "vocab.json"));
  std::string lines;
  for (std::string merge : merges) {
    lines += merge + "\n";
    std::erase(merge, ' ');
    ids.emplace(merge, ids.size());
  }
  ids.emplace("<|endoftext|>", ids.size());
  folder.write("vocab.json", ids.dump());
  folder.write("merges.txt", lines);
  return folder.path();
}

}  // namespace fulmen::test
