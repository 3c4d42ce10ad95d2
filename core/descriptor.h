#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace fulmen::detail {

/// An open file. A call that fails returns false, and leaves the cause in errno.
class Descriptor {
 public:
  Descriptor() = default;
  /// `flags` and `mode` are those of open(2).
  Descriptor(const std::filesystem::path& path, int flags, unsigned mode = 0666);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  /// A file in the temporary folder that has no name, and so goes when it is closed.
  static Descriptor temporary();

  int get() const { return fd_; }
  bool is_open() const { return fd_ >= 0; }
  bool sync() const;
  bool write_all(std::string_view bytes) const;
  /// Adds to `bytes` until the file ends or they number `limit`.
  bool read_all(std::string& bytes, size_t limit = std::string::npos) const;

 private:
  int fd_ = -1;
};

}  // namespace fulmen::detail
