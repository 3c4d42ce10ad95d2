#include <fulmen/core/descriptor.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fcntl.h>
#include <unistd.h>

namespace fulmen::detail {

Descriptor::Descriptor(const std::filesystem::path& path, int flags, unsigned mode)
    : fd_(open(path.c_str(), flags | O_CLOEXEC, mode)) {}

Descriptor Descriptor::temporary() {
  std::error_code absent;
  std::string name = std::filesystem::temp_directory_path(absent) / "fulmen-XXXXXX";
  Descriptor file;
  file.fd_ = mkostemp(name.data(), O_CLOEXEC);
  if (file.is_open()) unlink(name.c_str());
  return file;
}

Descriptor::~Descriptor() {
  if (is_open()) close(fd_);
}

bool Descriptor::sync() const { return is_open() && fsync(fd_) == 0; }

bool Descriptor::write_all(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = write(fd_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

bool Descriptor::read_all(std::string& bytes, size_t limit) const {
  std::string block(std::min(size_t{1} << 16U, limit), '\0');
  while (bytes.size() < limit) {
    const ssize_t count = read(fd_, block.data(), std::min(block.size(), limit - bytes.size()));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.append(block, 0, count);
  }
  return true;
}

}  // namespace fulmen::detail
