#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/mapped_file.h>

#include <cstring>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace fulmen::detail {

MappedFile::MappedFile(const std::filesystem::path& path, Access access) {
  std::error_code absent;
  // A pipe can be opened only once.
  const bool is_regular = std::filesystem::is_regular_file(path, absent);
  if (!is_regular || !map(Descriptor(path, O_RDONLY), access)) copy_ = read_file(path);
}

MappedFile::MappedFile(const Descriptor& file, Access access) {
  if (!map(file, access) && size_ > 0)
    throw Error(fmt::format("cannot map a file of {} bytes: {}.", size_, std::strerror(errno)));
}

MappedFile::~MappedFile() {
  if (address_ != nullptr) munmap(address_, size_);
}

void MappedFile::stream(std::string_view part,
                        const std::function<void(std::string_view)>& take) const {
  constexpr size_t kPieceBytes = size_t{4} << 20U;
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  for (size_t done = 0; done < part.size(); done += kPieceBytes) {
    const std::string_view piece = part.substr(done, kPieceBytes);
    take(piece);
    if (address_ == nullptr || piece.size() < page) continue;
    const size_t start = (piece.data() - bytes().data()) / page * page;
    madvise(static_cast<char*>(address_) + start, piece.size(), MADV_DONTNEED);
  }
}

bool MappedFile::allow_writing(std::string_view part) const {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto offset = static_cast<size_t>(part.data() - bytes().data());
  return address_ != nullptr && mprotect(static_cast<char*>(address_) + offset / page * page,
                                         offset % page + part.size(), PROT_READ | PROT_WRITE) == 0;
}

void MappedFile::drop_pages(std::string_view part) const {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const auto offset = static_cast<size_t>(part.data() - bytes().data());
  const size_t start = (offset + page - 1) / page * page;
  const size_t end = (offset + part.size()) / page * page;
  if (address_ != nullptr && start < end)
    madvise(static_cast<char*>(address_) + start, end - start, MADV_DONTNEED);
}

void MappedFile::drop_pages() const {
  if (address_ != nullptr) madvise(address_, size_, MADV_DONTNEED);
}

bool MappedFile::map(const Descriptor& file, Access access) {
  const off_t end = lseek(file.get(), 0, SEEK_END);
  if (end <= 0) return false;
  size_ = static_cast<size_t>(end);
  void* address = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (address == MAP_FAILED) return false;
  address_ = address;
  if (access == Access::scattered) madvise(address_, size_, MADV_RANDOM);
  return true;
}

}  // namespace fulmen::detail
