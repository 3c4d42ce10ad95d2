#pragma once

#include <filesystem>

namespace fulmen::detail {

class HasTokenizer {
 public:
  virtual ~HasTokenizer() = default;
  /// Writes the files that `AutoTokenizer.from_pretrained` reads.
  virtual void save_tokenizer(const std::filesystem::path& folder) const = 0;
};

}  // namespace fulmen::detail
