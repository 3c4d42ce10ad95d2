#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace fulmen::detail {

/// The bytes of one file, or of the text files under a folder, end to end in order of their paths.
class TextCorpus {
 public:
  /// In a folder, hidden and binary files are left out, as is whatever matches a pattern in
  /// `exclude` by its name or by its path from the folder.
  TextCorpus(const std::filesystem::path& path, const std::vector<std::string>& exclude);

  int64_t size() const { return std::ssize(bytes_); }
  /// Fills `tokens` with the bytes from `offset` on.
  void read(int64_t offset, std::span<int64_t> tokens) const;

 private:
  std::string bytes_;
};

}  // namespace fulmen::detail
