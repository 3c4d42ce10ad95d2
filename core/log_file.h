#pragma once

#include <fulmen/core/descriptor.h>

namespace fulmen::detail {

/// A file that a run adds to as it goes. If someone removes or replaces it meanwhile, it is made
/// again with all that it held. Each call throws Error if it cannot write.
class LogFile {
 public:
  /// Starts the file with its header.
  LogFile(std::filesystem::path path, std::string header);

  /// In one write, so that a kill leaves whole records.
  void append(std::string_view record);
  /// All that has been appended.
  std::string records() const;
  void rewrite(std::string header, std::string_view records);
  /// Makes it again if it is gone. A file that has taken its place is moved aside.
  void restore();

 private:
  std::filesystem::path path_;
  std::string header_;
  Descriptor file_;
  bool was_replaced_ = false;
};

}  // namespace fulmen::detail
