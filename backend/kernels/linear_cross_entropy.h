#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>

namespace fulmen {

struct LinearCrossEntropyOptions {
  at::Tensor bias;
  /// `at::Reduction::Mean`, `Sum` or `None`.
  int64_t reduction = at::Reduction::Mean;
  int64_t ignore_index = -100;
  double label_smoothing = 0;
};

/// The cross entropy of the logits `at::linear(input, weight, bias)`. `input` is [..., features],
/// and `target` has one class for each of its rows.
///
/// In a step, a mean or a sum is computed a few hundred rows at a time, so the logits of a
/// large vocabulary are never held whole.
at::Tensor linear_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& target,
                                const LinearCrossEntropyOptions& options = {});

namespace detail {

/// The same, or an undefined tensor where it would not work in chunks. `target` is flat.
at::Tensor chunked_cross_entropy(const at::Tensor& input, const at::Tensor& weight,
                                 const at::Tensor& target,
                                 const LinearCrossEntropyOptions& options);

}  // namespace detail
}  // namespace fulmen
