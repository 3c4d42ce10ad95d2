#pragma once

#include <fulmen/core/formats/safetensors.h>

#include "support/files.h"

namespace fulmen::test {

inline std::string idx_bytes(const at::Tensor& tensor, char type = 0x08) {
  std::string bytes = {0, 0, type, static_cast<char>(tensor.dim())};
  for (const int64_t size : tensor.sizes())
    bytes += {0, 0, static_cast<char>(size / 256), static_cast<char>(size % 256)};
  const at::Tensor big_endian = tensor.reshape({-1, 1}).view(at::kByte).flip(1);
  return bytes.append(static_cast<const char*>(big_endian.const_data_ptr()), big_endian.nbytes());
}

inline fs::path write_tensors(const fs::path& path,
                              const std::map<std::string, at::Tensor>& tensors) {
  State file;
  for (const auto& [name, tensor] : tensors) file.set_tensor(name, tensor);
  write_safetensors(path, file);
  return path;
}

/// The names of the tensors that the two do not hold alike, bit for bit.
inline std::vector<std::string> differences(const State& a, const State& b) {
  const auto bits = [](const at::Tensor& tensor) {
    return tensor.contiguous().view(-1).view(at::kByte);
  };
  std::vector<std::string> names;
  for (const auto& [name, tensor] : a.tensors()) {
    const at::Tensor other = b.tensors().contains(name) ? b.tensor(name) : at::Tensor();
    const bool same = other.defined() && other.dtype() == tensor.dtype() &&
                      other.sizes() == tensor.sizes() &&
                      (tensor.numel() == 0 || bits(other).equal(bits(tensor)));
    if (!same) names.push_back(name);
  }
  for (const auto& [name, tensor] : b.tensors()) {
    if (!a.tensors().contains(name)) names.push_back(name);
  }
  return names;
}

inline fs::path last_of(const TempDir& root, int version = 0) {
  return root / ("version_" + std::to_string(version)) / "checkpoints/last.safetensors";
}

}  // namespace fulmen::test
