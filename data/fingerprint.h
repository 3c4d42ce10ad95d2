#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

// 64-bit hashes by which a checkpoint knows its samples again. Checkpoints hold them, so they must
// never change.
namespace fulmen::detail {

/// To hash several parts, pass each result on as the next `seed`.
uint64_t fingerprint(std::string_view bytes, uint64_t seed = 0);

/// One for each row of these tensors, which are on the CPU and have as many rows each.
std::vector<uint64_t> fingerprints_of_rows(const std::vector<at::Tensor>& tensors);

}  // namespace fulmen::detail
