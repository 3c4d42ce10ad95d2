#include <ATen/Parallel.h>
#include <fulmen/core/random.h>
#include <fulmen/data/fingerprint.h>

#include <cstring>

namespace fulmen::detail {

uint64_t fingerprint(std::string_view bytes, uint64_t seed) {
  uint64_t hash = mix(seed, bytes.size());
  for (size_t place = 0; place < bytes.size(); place += sizeof(uint64_t)) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + place, std::min(sizeof word, bytes.size() - place));
    hash = mix(hash, word);
  }
  return hash;
}

std::vector<uint64_t> fingerprints_of_rows(const std::vector<at::Tensor>& tensors) {
  std::vector<uint64_t> hashes(tensors.front().size(0));
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor dense = tensor.contiguous();
    const std::string_view bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
    const size_t width = bytes.size() / std::max<size_t>(hashes.size(), 1);
    at::parallel_for(0, std::ssize(hashes), 1024, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        hashes[row] = fingerprint(bytes.substr(row * width, width), hashes[row]);
    });
  }
  return hashes;
}

}  // namespace fulmen::detail
