#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace fulmen::detail {

/// The data of each tensor in another type or on another device. Tensors that are views of the
/// same memory are so afterwards too, which `to` alone would undo.
std::vector<at::Tensor> converted_together(const std::vector<at::Tensor>& tensors,
                                           const at::TensorOptions& to, bool copy = false);

/// The same for all tensors that share memory. A sparse tensor shares with none.
const void* storage_of(const at::Tensor& tensor);

}  // namespace fulmen::detail
