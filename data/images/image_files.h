#pragma once

#include <fulmen/data/images/decoder.h>

#include <filesystem>
#include <functional>

namespace fulmen::detail {

struct ImageChecks {
  int64_t max_pixels;
  bool skips_damaged;
};

/// The pictures below a folder that can be read, in the order of their paths.
struct ImageFiles {
  /// `path` may also name one picture. Throws InputError if there is none, or if one is damaged or
  /// too large and is not to be skipped.
  ImageFiles(const std::filesystem::path& path, const ImageChecks& checks);

  /// Gives `use` the picture. What goes wrong becomes an InputError that names the file.
  void open(size_t index, const std::function<void(Decoder&)>& use) const;

  std::filesystem::path folder;
  /// Paths relative to `folder`.
  std::vector<std::string> names;

 private:
  /// What is wrong with the picture, or "".
  std::string problem_with(size_t index, const std::function<void(Decoder&)>& use) const;
  /// Without `decodes`, only by each file's header and its end.
  void check_all(bool decodes);

  ImageChecks checks_;
};

}  // namespace fulmen::detail
