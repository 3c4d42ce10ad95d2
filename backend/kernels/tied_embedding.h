#pragma once

#include <ATen/core/Tensor.h>

// An embedding's gradient is as large as its weight, and nearly all zeros. If an output layer has
// the same weight, autograd can add the few rows to that layer's gradient instead.
namespace fulmen::detail {

/// An alias whose gradient reaches `weight` last. Autograd adds a sparse gradient to a dense one in
/// place only if the dense one comes second.
at::Tensor with_late_gradient(const at::Tensor& weight);

/// Says that a backward pass through `loss` gives `weight` a dense gradient.
void note_dense_gradient(const at::Tensor& weight, const at::Tensor& loss);

/// A sparse gradient, if that has been said of the weight in this pass. See fast_kernels.h.
at::Tensor fast_embedding_backward(const at::Tensor& upstream, const at::Tensor& indices,
                                   int64_t rows, int64_t padding_index, bool scales_by_frequency,
                                   bool is_sparse);

}  // namespace fulmen::detail
