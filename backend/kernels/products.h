#pragma once

#include <ATen/core/Tensor.h>

// Float32 matrix products through oneDNN. See fast_kernels.h.
namespace fulmen::detail {

at::Tensor fast_mm(const at::Tensor& left, const at::Tensor& right);
at::Tensor fast_bmm(const at::Tensor& left, const at::Tensor& right);
at::Tensor fast_addmm(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                      const at::Scalar& beta, const at::Scalar& alpha);
at::Tensor fast_baddbmm(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha);

/// `result = left * right + beta * result`, for matrices or batches of them. The factors have a
/// type that `gemm` takes, and each matrix of `result` is contiguous float32.
void multiply_into(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right,
                   float beta);

}  // namespace fulmen::detail
