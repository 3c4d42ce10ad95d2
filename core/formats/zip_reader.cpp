#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/file_backed.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/formats/zip_reader.h>

#include <algorithm>
#include <caffe2/serialize/inline_container.h>
#include <zlib.h>

namespace fulmen::detail {
namespace {

class BytesAdapter final : public caffe2::serialize::ReadAdapterInterface {
 public:
  BytesAdapter(std::string_view bytes, const MappedFile* mapping)
      : bytes_(bytes), mapping_(mapping) {}
  size_t size() const override { return bytes_.size(); }
  size_t read(uint64_t position, void* target, size_t count, const char* /*what*/) const override {
    const std::string_view part = bytes_.substr(std::min(position, size()), count);
    auto* next = static_cast<char*>(target);
    if (mapping_ == nullptr) return part.copy(next, count);
    mapping_->stream(part, [&](std::string_view piece) { next += piece.copy(next, piece.size()); });
    return part.size();
  }

 private:
  std::string_view bytes_;
  const MappedFile* mapping_;
};

// A record's CRC, which LibTorch's reader neither checks nor returns. 0 if the record has none.
uint32_t recorded_crc(std::string_view file, size_t header, size_t data_end) {
  const auto word_at = [&](size_t position) {
    uint32_t word = 0;
    if (position < file.size()) file.copy(reinterpret_cast<char*>(&word), sizeof word, position);
    return word;
  };
  constexpr uint32_t kFollowsTheData = 1U << 3U;
  constexpr uint32_t kDescriptorMagic = 0x08074B50;
  if ((word_at(header + 6) & kFollowsTheData) == 0) return word_at(header + 14);
  return word_at(data_end) == kDescriptorMagic ? word_at(data_end + 4) : 0;
}

}  // namespace

ZipReader::ZipReader(std::string_view file, const MappedFile* mapping)
    : file_(file),
      unread_(file.size()),
      zip_(std::make_shared<caffe2::serialize::PyTorchStreamReader>(
          std::make_shared<BytesAdapter>(file, mapping))) {
  if (contains("byteorder") && bytes_of(record("byteorder")) != "little")
    throw InputError("it was saved on a big-endian machine");
}

bool ZipReader::contains(const std::string& name) const { return zip_->hasRecord(name); }

std::vector<std::string> ZipReader::names() const { return zip_->getAllRecords(); }

const at::Tensor& ZipReader::record(const std::string& name) {
  if (records_.contains(name)) return records_.at(name);
  if (!contains(name)) throw InputError(fmt::format("it lacks '{:.100}'", name));
  const size_t size = zip_->getRecordSize(name);
  // PyTorch does not compress, so this also keeps a small file from claiming much memory.
  if (size > unread_) throw InputError("it is damaged, or was compressed after torch.save");
  unread_ -= size;
  if (size == 0) return records_[name] = at::empty({0}, at::kByte);
  const size_t offset = zip_->getRecordOffset(name);
  const uint32_t crc = recorded_crc(file_, zip_->getRecordHeaderOffset(name), offset + size);
  uLong found = 0;
  const auto add_to_crc = [&](std::string_view piece) {
    found = crc32_z(found, reinterpret_cast<const Bytef*>(piece.data()), piece.size());
  };
  // Only a record that is not compressed has the checksum of its bytes in the file.
  constexpr size_t kAlignment = 64;
  const std::string_view stored = file_.substr(std::min(offset, file_.size()), size);
  if (lender_ && stored.size() == size && size >= kFewestBytesInFile && offset % kAlignment == 0) {
    lender_->stream(stored, add_to_crc);
    const at::Tensor borrowed = found == crc ? bytes_in_file(lender_, stored) : at::Tensor();
    if (borrowed.defined()) return records_[name] = borrowed;
    found = 0;
  }
  const at::Tensor bytes = at::empty({static_cast<int64_t>(size)}, at::kByte);
  zip_->getRecord(name, bytes.data_ptr(), size);
  add_to_crc(bytes_of(bytes));
  if (crc != 0 && crc != found)
    throw InputError(fmt::format("it is damaged: '{:.100}' does not match its checksum", name));
  return records_[name] = bytes;
}

at::Tensor tensor_in(const at::Tensor& bytes, at::ScalarType type, at::IntArrayRef shape,
                     at::IntArrayRef strides, int64_t offset) {
  const auto is_negative = [](int64_t count) { return count < 0; };
  bool fits = shape.size() == strides.size() && shape.size() <= 64 && offset >= 0 &&
              std::ranges::none_of(shape, is_negative) &&
              std::ranges::none_of(strides, is_negative);
  if (fits && std::ranges::count(shape, 0) > 0) return at::empty(shape, type);
  int64_t last = offset;
  for (size_t dim = 0; fits && dim < shape.size(); ++dim) {
    int64_t reach = 0;
    fits = !__builtin_mul_overflow(shape[dim] - 1, strides[dim], &reach) &&
           !__builtin_add_overflow(last, reach, &last);
  }
  if (!fits || last >= bytes.numel() / static_cast<int64_t>(c10::elementSize(type)))
    throw InputError("a tensor in it is damaged");
  return bytes.view(type).as_strided(shape, strides, offset);
}

}  // namespace fulmen::detail
