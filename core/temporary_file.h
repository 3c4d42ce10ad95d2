#pragma once

#include <fulmen/core/descriptor.h>

namespace fulmen::detail {

/// A hidden file, which is removed unless it is published. It is locked while it lives. A kill
/// releases the lock, which is how another process, on any machine, tells that it was abandoned.
class TemporaryFile {
 public:
  explicit TemporaryFile(const std::filesystem::path& folder);
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile();

  /// Not open if it could not be made.
  const Descriptor& file() const { return file_; }
  const std::filesystem::path& path() const { return path_; }
  /// Puts it on the disk under that name. False if that fails, with the cause in errno.
  bool publish_as(const std::filesystem::path& path) const;

 private:
  std::filesystem::path path_;
  Descriptor file_;
};

}  // namespace fulmen::detail
