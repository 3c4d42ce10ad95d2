#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>

#include <cerrno>
#include <charconv>
#include <cstring>
#include <fcntl.h>
#include <functional>
#include <map>
#include <unistd.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kVersionPrefix = "version_";

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags) : fd_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (is_open()) close(fd_);
  }

  bool is_open() const { return fd_ >= 0; }
  bool sync() const { return is_open() && fsync(fd_) == 0; }

  bool write_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t count = write(fd_, bytes.data(), bytes.size());
      if (count < 0 && errno != EINTR) return false;
      if (count > 0) bytes.remove_prefix(count);
    }
    return true;
  }

  bool read_all(std::string& bytes) const {
    std::string block(size_t{1} << 16U, '\0');
    while (const ssize_t count = read(fd_, block.data(), block.size())) {
      if (count < 0 && errno != EINTR) return false;
      if (count > 0) bytes.append(block, 0, count);
    }
    return true;
  }

 private:
  int fd_;
};

std::map<int64_t, fs::path, std::greater<>> versions_by_number(const fs::path& root) {
  std::map<int64_t, fs::path, std::greater<>> found;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(root, absent)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kVersionPrefix)) continue;
    int32_t number = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kVersionPrefix.size(), end, number);
    if (parsed.ec == std::errc() && parsed.ptr == end && number >= 0) found[number] = entry.path();
  }
  return found;
}

[[noreturn]] void refuse_folder(const fs::path& folder, const std::error_code& cause) {
  throw InputError(
      fmt::format("{}: cannot create this folder: {}. Choose one that you can write to.",
                  folder.string(), cause.message()));
}

}  // namespace

std::string read_file(const fs::path& path) {
  std::string bytes;
  std::error_code unknown;
  if (const auto size = fs::file_size(path, unknown); !unknown) bytes.reserve(size);
  const Descriptor file(path, O_RDONLY);
  if (!file.is_open() || !file.read_all(bytes)) {
    const std::string cause = std::strerror(errno);
    throw InputError(
        fmt::format("{}: cannot read this file: {}. Check the path and its permissions.",
                    path.string(), cause));
  }
  return bytes;
}

void write_file_atomically(const fs::path& path, const std::vector<std::string_view>& parts) {
  const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
  const fs::path temporary = folder / fmt::format(".{}.{}.tmp", path.filename().string(), getpid());
  const Descriptor file(temporary, O_WRONLY | O_CREAT | O_TRUNC);
  bool written = file.is_open();
  for (const std::string_view part : parts) written = written && file.write_all(part);
  if (!written || !file.sync() || rename(temporary.c_str(), path.c_str()) != 0) {
    const std::string cause = std::strerror(errno);
    unlink(temporary.c_str());
    throw Error(fmt::format(
        "{}: cannot write this file: {}. An earlier version of it is untouched. Check the folder's "
        "space and permissions.",
        path.string(), cause));
  }
  // Makes the rename survive a power cut. Some file systems cannot sync a folder, which is no
  // error.
  Descriptor(folder, O_RDONLY | O_DIRECTORY).sync();
}

void create_folder(const fs::path& folder) {
  std::error_code cause;
  if (!folder.empty()) fs::create_directories(folder, cause);
  if (cause) refuse_folder(folder, cause);
}

std::vector<fs::path> version_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  for (const auto& [number, folder] : versions_by_number(root)) folders.push_back(folder);
  return folders;
}

fs::path create_version_folder(const fs::path& root) {
  create_folder(root);
  const auto existing = versions_by_number(root);
  for (int64_t number = existing.empty() ? 0 : existing.begin()->first + 1;; ++number) {
    fs::path folder = root / fmt::format("{}{}", kVersionPrefix, number);
    std::error_code cause;
    if (fs::create_directory(folder, cause)) return folder;
    if (cause && cause != std::errc::file_exists) refuse_folder(folder, cause);
  }
}

}  // namespace fulmen::detail
