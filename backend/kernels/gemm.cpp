#include <ATen/Context.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>
#include <fulmen/backend/kernels/gemm.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/backend/kernels/widening.h>

#include <climits>
#include <dlfcn.h>

namespace fulmen::detail {
namespace {

// `dnnl_sgemm` and its twin for bfloat16. Unlike a matmul primitive they compile no code for a new
// shape, and with AVX2 they are twice as fast in a linear layer's backward pass.
using OnednnGemm = int(char transposes_left, char transposes_right, int64_t rows, int64_t columns,
                       int64_t inner, float alpha, const void* left, int64_t left_stride,
                       const void* right, int64_t right_stride, float beta, float* result,
                       int64_t result_stride);

bool runs_under_sanitizer() {
  return dlsym(RTLD_DEFAULT, "__sanitizer_print_stack_trace") != nullptr;
}

// Opened, not linked. LibTorch holds a copy of oneDNN whose functions it does not export, but some
// of whose internals it does. If the two copies see each other's, one of them falls back to its
// reference code, which is six times slower.
void* open_onednn() {
  // A sanitizer ends the program at RTLD_DEEPBIND.
  if (runs_under_sanitizer()) return nullptr;
  // Only one that lies beside LibTorch is sure to share its threads.
  void* libtorch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  std::array<char, PATH_MAX> folder{};
  if (libtorch == nullptr || dlinfo(libtorch, RTLD_DI_ORIGIN, folder.data()) != 0) return nullptr;
  return dlopen((std::string(folder.data()) + "/libdnnl.so.3").c_str(), RTLD_LAZY | RTLD_DEEPBIND);
}

OnednnGemm* onednn_gemm(c10::ScalarType type) {
  if (vector_code() == VectorCode::portable || !at::globalContext().userEnabledMkldnn())
    return nullptr;
  static const std::array<void*, 2> kFunctions = [library = open_onednn()] {
    if (library == nullptr) return std::array<void*, 2>{};
    return std::array{dlsym(library, "dnnl_sgemm"), dlsym(library, "dnnl_gemm_bf16bf16f32")};
  }();
  return reinterpret_cast<OnednnGemm*>(kFunctions[type == at::kFloat ? 0 : 1]);
}

at::Tensor as_tensor(const Matrix& matrix) {
  return at::from_blob(
      matrix.values.data, {matrix.rows, matrix.columns},
      {matrix.is_transposed ? 1 : matrix.stride, matrix.is_transposed ? matrix.stride : 1},
      at::kFloat);
}

}  // namespace

bool has_fast_gemm() {
  // So that a sanitizer sees the kernels that are built on `gemm`, though it is slow there.
  static const bool kIsSanitized = runs_under_sanitizer();
  return kIsSanitized || onednn_gemm(at::kFloat) != nullptr;
}

bool gemm_takes(c10::ScalarType type) {
  return type == at::kFloat ||
         (type == at::kBFloat16 && has_native_products(type) && onednn_gemm(type) != nullptr);
}

void gemm(const Matrix& left, const Matrix& right, float* result, float beta) {
  if (OnednnGemm* multiply = onednn_gemm(left.values.type)) {
    const int status =
        multiply(left.is_transposed ? 'T' : 'N', right.is_transposed ? 'T' : 'N', left.rows,
                 right.columns, left.columns, 1, left.values.data, left.stride, right.values.data,
                 right.stride, beta, result, right.columns);
    TORCH_CHECK(status == 0, "oneDNN's matrix product failed with status ", status);
    return;
  }
  at::Tensor sums = as_tensor({{result, at::kFloat}, left.rows, right.columns, right.columns});
  at::cpu::addmm_(sums, as_tensor(left), as_tensor(right), beta);
}

}  // namespace fulmen::detail
