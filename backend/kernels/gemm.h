#pragma once

#include <fulmen/backend/kernels/flat_values.h>

namespace fulmen::detail {

/// A matrix in someone else's memory.
struct Matrix {
  FlatValues values;
  int64_t rows;
  int64_t columns;
  /// From one row to the next, or from one column to the next if it is transposed.
  int64_t stride;
  bool is_transposed = false;

  Matrix t() const { return {values, columns, rows, stride, !is_transposed}; }
};

/// Whether `gemm` calls oneDNN, which is the fastest with AVX2 or AVX-512. LibTorch calls MKL,
/// which leaves AVX-512 unused on AMD's processors.
bool has_fast_gemm();

/// Whether `gemm` takes factors of this type: float32, and bfloat16 where oneDNN is fast with it.
bool gemm_takes(c10::ScalarType type);

/// BLAS's `result = left * right + beta * result`, for a beta of 0 or 1. The rows of `result`
/// touch. Inside `at::parallel_for` it stays on the calling thread.
void gemm(const Matrix& left, const Matrix& right, float* result, float beta = 0);

}  // namespace fulmen::detail
