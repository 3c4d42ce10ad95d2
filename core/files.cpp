#include <fmt/format.h>
#include <fulmen/core/descriptor.h>
#include <fulmen/core/error.h>
#include <fulmen/core/file_backed.h>
#include <fulmen/core/files.h>
#include <fulmen/core/temporary_file.h>
#include <fulmen/core/text.h>

#include <cerrno>
#include <cstring>
#include <fcntl.h>
#include <random>
#include <sys/file.h>
#include <unistd.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemporaryPrefix = ".fulmen-";
constexpr std::string_view kTemporarySuffix = ".tmp";

void remove_if_abandoned(const fs::path& path) {
  const std::string name = path.filename().string();
  if (!name.starts_with(kTemporaryPrefix) || !name.ends_with(kTemporarySuffix)) return;
  const Descriptor file(path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK);
  if (file.is_open() && flock(file.get(), LOCK_EX | LOCK_NB) == 0) unlink(path.c_str());
}

// Makes a new name survive a power cut. Some file systems cannot sync a folder, which is no error.
void sync_folder_of(const fs::path& path) {
  Descriptor(path.has_parent_path() ? path.parent_path() : ".", O_RDONLY | O_DIRECTORY).sync();
}

[[noreturn]] void refuse_folder(const fs::path& folder, const std::error_code& cause) {
  throw InputError(
      fmt::format("{}: cannot create this folder: {}. Choose one that you can write to.",
                  folder.string(), cause.message()));
}

}  // namespace

TemporaryFile::TemporaryFile(const fs::path& folder) {
  std::random_device random;
  // Try again if another process removed the file as abandoned just before it was locked.
  do {
    path_ = folder /
            fmt::format("{}{:08x}{:08x}{}", kTemporaryPrefix, random(), random(), kTemporarySuffix);
    file_ = Descriptor(path_, O_WRONLY | O_CREAT | O_EXCL);
    if (!file_.is_open()) return;
    flock(file_.get(), LOCK_EX);
  } while (access(path_.c_str(), F_OK) != 0 && errno == ENOENT);
}

TemporaryFile::~TemporaryFile() {
  if (file_.is_open()) unlink(path_.c_str());
}

bool TemporaryFile::publish_as(const fs::path& path) const {
  if (!file_.sync() || rename(path_.c_str(), path.c_str()) != 0) return false;
  sync_folder_of(path);
  return true;
}

std::string problem_if_missing(const fs::path& path) {
  std::error_code unreadable;
  if (fs::exists(path, unreadable)) return "";
  std::vector<std::string> neighbours;
  for (const auto& entry : fs::directory_iterator(path.parent_path(), unreadable)) {
    neighbours.push_back(entry.path().filename().string());
  }
  std::string advice = did_you_mean(path.filename().string(), neighbours);
  if (advice.empty()) {
    advice = "A path in a file is relative to that file; any other, to the working directory.";
  }
  return fmt::format("names '{}', which does not exist. {}", path.string(), advice);
}

void require_existing(const fs::path& path, const std::string& option) {
  if (std::string problem = problem_if_missing(path); !problem.empty())
    throw OptionError(option, std::move(problem));
}

std::string read_file(const fs::path& path, size_t limit) {
  std::string bytes;
  std::error_code unknown;
  if (const size_t size = fs::file_size(path, unknown); !unknown)
    bytes.reserve(std::min(size, limit));
  const Descriptor file(path, O_RDONLY);
  if (file.is_open() && file.read_all(bytes, limit)) return bytes;
  const int cause = errno;
  throw InputError(
      cause == EISDIR
          ? fmt::format("{}: is a folder. Name a file in it.", path.string())
          : fmt::format("{}: cannot read this file: {}. Check the path and its permissions.",
                        path.string(), std::strerror(cause)));
}

void write_file_atomically(const fs::path& path, const std::vector<std::string_view>& parts) {
  const TemporaryFile temporary(path.parent_path());
  bool written = temporary.file().is_open();
  for (const std::string_view part : parts) {
    written = written && temporary.file().write_all(part);
    if (written) drop_spilled_pages(part);
  }
  if (!written || !temporary.publish_as(path)) {
    const std::string cause = std::strerror(errno);
    throw Error(fmt::format(
        "{}: cannot write this file: {}. An earlier version of it is untouched. Check the folder's "
        "space and permissions.",
        path.string(), cause));
  }
}

fs::path free_name_beside(const fs::path& path) {
  for (int number = 1;; ++number) {
    fs::path other = path.parent_path() / fmt::format("{}-{}{}", path.stem().string(), number,
                                                      path.extension().string());
    if (!fs::exists(other)) return other;
  }
}

void remove_abandoned_files(const fs::path& folder, bool below) {
  std::error_code unreadable;
  for (fs::recursive_directory_iterator entry(folder, unreadable), end; entry != end;
       entry.increment(unreadable)) {
    if (!below) entry.disable_recursion_pending();
    remove_if_abandoned(entry->path());
  }
}

void create_folder(const fs::path& folder) {
  std::error_code cause;
  if (!folder.empty() && fs::create_directories(folder, cause)) sync_folder_of(folder);
  if (cause) refuse_folder(folder, cause);
}

bool create_new_folder(const fs::path& folder) {
  std::error_code cause;
  const bool is_new = fs::create_directory(folder, cause);
  if (is_new) sync_folder_of(folder);
  if (cause && cause != std::errc::file_exists) refuse_folder(folder, cause);
  return is_new;
}

}  // namespace fulmen::detail

void fulmen::prepare_folder(const std::filesystem::path& folder) {
  detail::create_folder(folder);
  detail::remove_abandoned_files(folder, /*below=*/false);
  const detail::TemporaryFile trial(folder);
  if (trial.file().is_open()) return;
  const std::string cause = std::strerror(errno);
  throw InputError(
      fmt::format("{}: cannot write to this folder: {}. Choose one that you can write to.",
                  folder.string(), cause));
}
