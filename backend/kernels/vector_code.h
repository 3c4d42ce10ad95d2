#pragma once

#include <cstdint>

// One source for every CPU: a plain loop is compiled once for each instruction set, and the choice
// is made at run time.
namespace fulmen::detail {

enum class VectorCode : uint8_t { portable, avx2, avx512 };

/// The widest that LibTorch uses on this CPU, which `ATEN_CPU_CAPABILITY` can lower.
VectorCode vector_code();
const char* vector_code_name();

#if defined(__x86_64__)
[[gnu::target("avx2,fma"), gnu::flatten]] auto run_as_avx2(const auto& loop) { return loop(); }
[[gnu::target("fma,avx512f,avx512bw,avx512dq,avx512vl"), gnu::flatten]] auto run_as_avx512(
    const auto& loop) {
  return loop();
}
#endif

/// Calls `loop`, which should call only what can be inlined.
auto vectorized(const auto& loop) {
#if defined(__x86_64__)
  static const VectorCode kCode = vector_code();
  if (kCode == VectorCode::avx512) return run_as_avx512(loop);
  if (kCode == VectorCode::avx2) return run_as_avx2(loop);
#endif
  return loop();
}

}  // namespace fulmen::detail
