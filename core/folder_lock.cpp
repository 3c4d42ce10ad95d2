#include <fulmen/core/folder_lock.h>

#include <cerrno>
#include <fcntl.h>
#include <sys/file.h>

namespace fulmen::detail {

// On a file system that has no locks, every folder counts as unused.
FolderLock::FolderLock(const std::filesystem::path& folder)
    : folder_(folder, O_RDONLY | O_DIRECTORY),
      is_shared_(flock(folder_.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
  flock(folder_.get(), LOCK_SH);
}

}  // namespace fulmen::detail
