#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// A range along a tensor's first dimension. A tensor without dimensions counts as one row.
struct Rows {
  static Rows all_of(const at::Tensor& tensor) {
    return {0, tensor.dim() > 0 ? tensor.size(0) : 1};
  }

  bool empty() const { return begin == end; }
  /// A view.
  at::Tensor of(const at::Tensor& tensor) const {
    if (*this == all_of(tensor)) return tensor;
    return (tensor.dim() > 0 ? tensor : tensor.unsqueeze(0)).narrow(0, begin, end - begin);
  }
  bool operator==(const Rows&) const = default;

  int64_t begin = 0;
  int64_t end = 0;
};

}  // namespace fulmen::detail
