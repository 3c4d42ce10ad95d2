#pragma once

#include <fulmen/core/descriptor.h>

namespace fulmen::detail {

/// Marks a folder as in use while it lives. Any number may mark one folder. A kill releases it.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);

  /// Whether the folder was in use already.
  bool is_shared() const { return is_shared_; }

 private:
  Descriptor folder_;
  bool is_shared_;
};

}  // namespace fulmen::detail
