#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>

namespace fulmen::detail {

/// Reads a file in the IDX format of MNIST, gzipped or not. Throws InputError.
at::Tensor read_idx(const std::filesystem::path& path);

}  // namespace fulmen::detail
