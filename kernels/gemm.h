#pragma once

#include <cstdint>

namespace fulmen::detail {

/// A float32 matrix in someone else's memory.
struct Matrix {
  const float* data;
  int64_t rows;
  int64_t columns;
  /// From one row to the next, or from one column to the next if it is transposed.
  int64_t stride;
  bool is_transposed = false;

  Matrix t() const { return {data, columns, rows, stride, !is_transposed}; }
};

/// Whether `gemm` calls oneDNN, which is the fastest with AVX2 or AVX-512. LibTorch calls MKL,
/// which leaves AVX-512 unused on AMD's processors.
bool multiplies_with_onednn();

/// BLAS's `result = alpha * left * right + beta * result`. The rows of `result` touch, and a beta
/// of 0 does not read it. Inside `at::parallel_for` it stays on the calling thread.
void gemm(const Matrix& left, const Matrix& right, float* result, float alpha = 1, float beta = 0);

}  // namespace fulmen::detail
