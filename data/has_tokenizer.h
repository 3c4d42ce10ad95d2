#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace fulmen::detail {

class HasTokenizer {
 public:
  virtual ~HasTokenizer() = default;
  /// Writes the files that `AutoTokenizer.from_pretrained` reads.
  virtual void save_tokenizer(const std::filesystem::path& folder) const = 0;
  /// Nothing if its tokens are plain bytes.
  virtual std::optional<std::string> text_of_token(int64_t id) const = 0;
};

}  // namespace fulmen::detail
