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

struct Product {
  at::Tensor left, right;
};

/// `scale * sum(left * right) + bias`, summed in float32 and then rounded to `type`. The factors
/// are matrices of a type that `gemm` takes, and `bias` is undefined or has a value for each
/// column.
at::Tensor sum_of_products(at::ScalarType type, const std::vector<Product>& products,
                           const at::Tensor& bias = {}, float scale = 1);

/// Of a contiguous matrix, in float32.
at::Tensor column_sums(const at::Tensor& matrix);

}  // namespace fulmen::detail
