#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// The files of a Hugging Face tokenizer of GPT-2's kind.
namespace fulmen::detail {

struct Vocabulary {
  struct Token {
    std::string bytes;
    int32_t id;
  };

  /// What merging starts from and leads to.
  std::vector<Token> tokens;
  /// Earlier ones come first.
  std::vector<std::pair<std::string, std::string>> merges;
  /// Found in the text as they stand, such as "<|endoftext|>".
  std::vector<Token> added;
  /// For messages.
  std::string source;
};

/// From `tokenizer.json`, or else `vocab.json` and `merges.txt`. Throws InputError, also for a
/// tokenizer that treats text in any other way than GPT-2's.
Vocabulary read_vocabulary(const std::filesystem::path& folder);

void copy_vocabulary(const std::filesystem::path& from, const std::filesystem::path& to);
/// Writes the tokenizer whose tokens are the 256 bytes.
void write_byte_vocabulary(const std::filesystem::path& folder);

}  // namespace fulmen::detail
