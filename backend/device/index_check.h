#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace fulmen::detail {

/// Calls `refuse`, which must throw, with a value that is no whole number from 0 to `count` - 1.
/// Places where `is_ignored` is set may hold anything.
///
/// In a run on a GPU that call comes with the next read, so as not to wait. Until then the result,
/// in int64, has 0 for such values: a kernel that met one would end the process.
at::Tensor checked_indices(const at::Tensor& values, int64_t count, const at::Tensor& is_ignored,
                           std::function<void(double)> refuse);

/// The same for the targets of a cross entropy on a GPU, with the error that a CPU's kernel gives.
at::Tensor checked_targets(const at::Tensor& targets, int64_t classes, int64_t ignore_index);

}  // namespace fulmen::detail
