#pragma once

#include <fulmen/data/text/pipeline.h>

#include <filesystem>

// The files of a Hugging Face tokenizer.
namespace fulmen::detail {

struct Vocabulary {
  struct Token {
    std::string bytes;
    int32_t id;
    /// An added token that is looked for after the normalizer has run.
    bool is_normalized = false;
    bool is_special = true;
  };
  struct Roles {
    std::optional<int32_t> end_of_text;
    std::optional<int32_t> padding;
  };

  /// What merging starts from and leads to.
  std::vector<Token> tokens;
  /// Earlier ones come first.
  std::vector<std::pair<std::string, std::string>> merges;
  /// Found in the text as they stand, such as "<|endoftext|>".
  std::vector<Token> added;
  Pipeline pipeline;
  Roles roles;
  /// For messages.
  std::string source;
};

/// From a folder's `tokenizer.json`, or else its `vocab.json` and `merges.txt`; or from such a file
/// as the first. Throws InputError, also for a stage that fulmen lacks.
Vocabulary read_vocabulary(const std::filesystem::path& path);

void copy_vocabulary(const std::filesystem::path& path, const std::filesystem::path& to);
/// Writes the tokenizer whose tokens are the 256 bytes.
void write_byte_vocabulary(const std::filesystem::path& folder);

}  // namespace fulmen::detail
