#pragma once

#include <filesystem>

// They write a folder that `AutoTokenizer.from_pretrained` reads, in place of any tokenizer there.
namespace fulmen::detail {

/// `path` is a folder, or a `tokenizer.json`. The copy gives the same ids.
void copy_vocabulary(const std::filesystem::path& path, const std::filesystem::path& to);
/// Writes the tokenizer whose tokens are the 256 bytes.
void write_byte_vocabulary(const std::filesystem::path& folder);

}  // namespace fulmen::detail
