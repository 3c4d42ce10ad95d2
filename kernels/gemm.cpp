#include <ATen/Context.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>
#include <fulmen/kernels/gemm.h>
#include <fulmen/kernels/vector_code.h>

#ifdef FULMEN_ONEDNN
#include <oneapi/dnnl/dnnl.h>
#endif

namespace fulmen::detail {
namespace {

at::Tensor as_tensor(const Matrix& matrix) {
  return at::from_blob(
      const_cast<float*>(matrix.data), {matrix.rows, matrix.columns},
      {matrix.is_transposed ? 1 : matrix.stride, matrix.is_transposed ? matrix.stride : 1},
      at::kFloat);
}

}  // namespace

bool multiplies_with_onednn() {
#ifdef FULMEN_ONEDNN
  return vector_code() != VectorCode::portable && at::globalContext().userEnabledMkldnn();
#else
  return false;
#endif
}

void gemm(const Matrix& left, const Matrix& right, float* result, float alpha, float beta) {
#ifdef FULMEN_ONEDNN
  // Not oneDNN's matmul primitive. That compiles code for each new shape, and with AVX2 it takes
  // twice as long for the two products of a linear layer's backward pass.
  if (multiplies_with_onednn()) {
    const dnnl_status_t status =
        dnnl_sgemm(left.is_transposed ? 'T' : 'N', right.is_transposed ? 'T' : 'N', left.rows,
                   right.columns, left.columns, alpha, left.data, left.stride, right.data,
                   right.stride, beta, result, right.columns);
    TORCH_CHECK(status == dnnl_success, "oneDNN's matrix product failed with status ", status);
    return;
  }
#endif
  at::Tensor sums = as_tensor({result, left.rows, right.columns, right.columns});
  at::cpu::addmm_(sums, as_tensor(left), as_tensor(right), beta, alpha);
}

}  // namespace fulmen::detail
