#pragma once

#include <fulmen/core/descriptor.h>

#include <functional>

namespace fulmen::detail {

/// A file's bytes, which the system reads as they are touched and may drop again. What cannot be
/// mapped, such as a pipe, is read whole.
class MappedFile {
 public:
  enum class Access : uint8_t { in_order, scattered };

  /// Throws InputError when the file cannot be read.
  explicit MappedFile(const std::filesystem::path& path, Access access = Access::in_order);
  /// Throws Error when the file cannot be mapped.
  MappedFile(const Descriptor& file, Access access);
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  std::string_view bytes() const {
    return address_ != nullptr ? std::string_view(static_cast<const char*>(address_), size_)
                               : copy_;
  }
  /// Passes a part of `bytes()` to `take` piece by piece, and keeps none of it in memory.
  void stream(std::string_view part, const std::function<void(std::string_view)>& take) const;
  /// Lets a part of `bytes()` be written, which leaves the file as it is. False if that fails.
  bool allow_writing(std::string_view part) const;
  /// Gives back the memory of the pages that lie wholly within a part of `bytes()`.
  void drop_pages(std::string_view part) const;
  /// Gives back the memory of what has been read so far.
  void drop_pages() const;

 private:
  bool map(const Descriptor& file, Access access);

  void* address_ = nullptr;
  size_t size_ = 0;
  std::string copy_;
};

}  // namespace fulmen::detail
