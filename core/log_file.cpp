#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/log_file.h>

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace fulmen::detail {

LogFile::LogFile(std::filesystem::path path, std::string header) : path_(std::move(path)) {
  rewrite(std::move(header), "");
}

void LogFile::rewrite(std::string header, std::string_view records) {
  create_folder(path_.parent_path());
  write_file_atomically(path_, {header, records});
  header_ = std::move(header);
  file_ = Descriptor(path_, O_RDWR | O_APPEND);
}

std::string LogFile::records() const {
  std::string bytes;
  lseek(file_.get(), static_cast<off_t>(header_.size()), SEEK_SET);
  file_.read_all(bytes);
  return bytes;
}

void LogFile::restore() {
  struct stat own{};
  struct stat named{};
  const bool is_there = stat(path_.c_str(), &named) == 0;
  const bool is_own = is_there && fstat(file_.get(), &own) == 0 && own.st_ino == named.st_ino;
  if (is_own && own.st_size > 0) return;
  if (is_there && !is_own) {
    const std::filesystem::path aside = free_name_beside(path_);
    // A file that replaces ours twice is another run's log. It would take the name back with each
    // row, so ours moves aside instead.
    if (std::exchange(was_replaced_, true)) {
      path_ = aside;
    } else {
      std::filesystem::rename(path_, aside);
    }
  }
  rewrite(header_, records());
}

void LogFile::append(std::string_view record) {
  restore();
  const off_t size = lseek(file_.get(), 0, SEEK_END);
  if (file_.write_all(record)) return;
  const std::string cause = std::strerror(errno);
  // A full disk may have taken half of it.
  [[maybe_unused]] const int failed = ftruncate(file_.get(), size);
  throw Error(
      fmt::format("{}: cannot add a row: {}. Check the disk's space.", path_.string(), cause));
}

}  // namespace fulmen::detail
