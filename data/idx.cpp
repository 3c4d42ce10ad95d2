#include <ATen/ops/from_blob.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/data/idx.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <zlib.h>

namespace fulmen::detail {
namespace {

// zlib passes a file that is not gzipped through as it is.
class IdxFile {
 public:
  explicit IdxFile(const std::filesystem::path& path)
      : path_(path), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) refuse(std::strerror(errno));
  }

  [[noreturn]] void refuse(const std::string& cause) const {
    throw InputError(fmt::format("{}: cannot be read as IDX: {}. Download or copy it again.",
                                 path_.string(), cause));
  }

  std::vector<uint8_t> read(uint64_t count) const {
    std::vector<uint8_t> bytes = read_up_to(count);
    if (bytes.size() < count) refuse("it is empty or cut off");
    return bytes;
  }

  std::vector<uint8_t> read_rest(uint64_t count) const {
    // Asking for one byte more makes zlib go on to the checksum.
    std::vector<uint8_t> bytes = read_up_to(count + 1);
    if (bytes.size() != count)
      refuse(bytes.size() < count ? "it is cut off before the end of its data"
                                  : "it holds more data than its header says");
    return bytes;
  }

 private:
  // Grows with what arrives, so that a header cannot claim memory for data that is not there.
  std::vector<uint8_t> read_up_to(uint64_t count) const {
    constexpr uint64_t kBlock = 1U << 22U;
    std::vector<uint8_t> bytes;
    while (bytes.size() < count && gzeof(file_.get()) == 0) {
      const size_t done = bytes.size();
      const auto wanted = static_cast<unsigned>(std::min(kBlock, count - done));
      bytes.resize(done + wanted);
      const int got = gzread(file_.get(), bytes.data() + done, wanted);
      int status = Z_OK;
      gzerror(file_.get(), &status);
      if (status != Z_OK) refuse("its compressed data is cut short or damaged");
      bytes.resize(done + got);
    }
    return bytes;
  }

  std::filesystem::path path_;
  std::unique_ptr<gzFile_s, int (*)(gzFile)> file_;
};

}  // namespace

at::Tensor read_idx(const std::filesystem::path& path) {
  const std::map<uint8_t, at::ScalarType> types = {{0x08, at::kByte},  {0x09, at::kChar},
                                                   {0x0B, at::kShort}, {0x0C, at::kInt},
                                                   {0x0D, at::kFloat}, {0x0E, at::kDouble}};
  const IdxFile file(path);
  const std::vector<uint8_t> magic = file.read(4);
  if (magic[0] != 0 || magic[1] != 0 || !types.contains(magic[2]) || magic[3] == 0)
    file.refuse("it is in another format");
  const at::ScalarType type = types.at(magic[2]);
  const auto element_size = static_cast<int64_t>(c10::elementSize(type));

  std::vector<int64_t> shape(magic[3]);
  int64_t size = element_size;
  for (int64_t& length : shape) {
    for (const uint8_t byte : file.read(4)) length = length * 256 + byte;
    if (length == 0) file.refuse("it holds no samples");
    if (__builtin_mul_overflow(size, length, &size)) file.refuse("its header is damaged");
  }
  std::vector<uint8_t> bytes = file.read_rest(size);
  // Numbers are stored with the highest byte first.
  return at::from_blob(bytes.data(), {size / element_size, element_size}, at::kByte)
      .flip(1)
      .view(type)
      .view(shape);
}

}  // namespace fulmen::detail
