#include <ATen/Version.h>
#include <fulmen/precision/vector_code.h>

namespace fulmen::detail {

VectorCode vector_code() {
  static const std::string kCapability = at::get_cpu_capability();
  if (kCapability == "AVX512") return VectorCode::avx512;
  return kCapability == "AVX2" ? VectorCode::avx2 : VectorCode::portable;
}

}  // namespace fulmen::detail
