#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <fulmen/core/file_backed.h>

#include <cstring>
#include <map>
#include <mutex>
#include <sys/mman.h>

namespace fulmen::detail {
namespace {

// The mappings of the temporary files: their sizes, by where they start.
struct Spills {
  static Spills& all() {
    // Never destroyed, since a tensor with static storage may outlive it.
    static auto* const kAll = new Spills;
    return *kAll;
  }

  std::mutex mutex;
  std::map<char*, size_t, std::greater<>> sizes;
};

void unmap_spill(void* start) {
  const std::scoped_lock lock(Spills::all().mutex);
  munmap(start, Spills::all().sizes.extract(static_cast<char*>(start)).mapped());
}

struct Loan {
  std::shared_ptr<const MappedFile> file;
  std::string_view part;
};

void end_loan(void* context) {
  const std::unique_ptr<Loan> loan(static_cast<Loan*>(context));
  loan->file->drop_pages(loan->part);
}

}  // namespace

at::Tensor bytes_in_file(const std::shared_ptr<const MappedFile>& file, std::string_view part) {
  if (!file->allow_writing(part)) return {};
  c10::DataPtr data(const_cast<char*>(part.data()), new Loan{file, part}, end_loan, c10::kCPU);
  c10::Storage storage({}, part.size(), std::move(data), c10::GetCPUAllocator(),
                       /*resizable=*/true);
  return at::empty({0}, at::kByte).set_(std::move(storage));
}

void spill(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  const size_t size = storage.nbytes();
  if (size < kFewestBytesInFile || storage.data_ptr().get_deleter() == unmap_spill) return;
  const Descriptor file = Descriptor::temporary();
  if (!file.is_open() || !file.write_all({static_cast<const char*>(storage.data()), size})) return;
  // Shared, so that what is written to it is not lost when its pages are dropped.
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) return;
  {
    const std::scoped_lock lock(Spills::all().mutex);
    Spills::all().sizes[static_cast<char*>(start)] = size;
  }
  storage.set_data_ptr_noswap({start, start, unmap_spill, c10::kCPU});
}

void drop_spilled_pages(std::string_view bytes) {
  const std::scoped_lock lock(Spills::all().mutex);
  const auto found = Spills::all().sizes.lower_bound(bytes.data());
  if (found != Spills::all().sizes.end() &&
      std::less<>()(bytes.data(), found->first + found->second))
    madvise(found->first, found->second, MADV_DONTNEED);
}

void bring_into_memory(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage()) return;
  const c10::Storage& storage = tensor.storage();
  const c10::DeleterFnPtr deleter = storage.data_ptr().get_deleter();
  if (deleter != unmap_spill && deleter != end_loan) return;
  c10::DataPtr own = c10::GetCPUAllocator()->allocate(storage.nbytes());
  std::memcpy(own.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(own));
}

}  // namespace fulmen::detail
