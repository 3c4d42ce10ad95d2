#include <ATen/Version.h>
#include <fulmen/backend/kernels/vector_code.h>

namespace fulmen::detail {

VectorCode vector_code() {
  static const std::string kCapability = at::get_cpu_capability();
  if (kCapability == "AVX512") return VectorCode::avx512;
  return kCapability == "AVX2" ? VectorCode::avx2 : VectorCode::portable;
}

const char* vector_code_name() {
  if (vector_code() == VectorCode::portable) return "portable";
  return vector_code() == VectorCode::avx2 ? "AVX2" : "AVX-512";
}

}  // namespace fulmen::detail
