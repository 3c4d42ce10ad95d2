#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/vector_code.h>

#include <bit>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace fulmen::detail {
namespace {

#if defined(__x86_64__)
// Compilers do not make these instructions of a plain loop. Each returns the count that it did.
[[gnu::target("avx2,f16c")]] size_t widen_with_f16c(const c10::Half* narrow, float* wide,
                                                    size_t count) {
  size_t done = 0;
  for (; done + 8 <= count; done += 8)
    _mm256_storeu_ps(
        wide + done,
        _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(narrow + done))));
  return done;
}

[[gnu::target("avx2,f16c")]] size_t round_with_f16c(const float* wide, c10::Half* narrow,
                                                    size_t count) {
  size_t done = 0;
  for (; done + 8 <= count; done += 8) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(narrow + done),
                     _mm256_cvtps_ph(_mm256_loadu_ps(wide + done), _MM_FROUND_TO_NEAREST_INT));
  }
  return done;
}

[[gnu::target("avx512f,avx512bw,avx512vl,avx512bf16")]] size_t round_with_avx512(const float* wide,
                                                                                 uint16_t* narrow,
                                                                                 size_t count) {
  size_t done = 0;
  for (; done + 32 <= count; done += 32) {
    const __m512bh both =
        _mm512_cvtne2ps_pbh(_mm512_loadu_ps(wide + done + 16), _mm512_loadu_ps(wide + done));
    std::memcpy(narrow + done, &both, sizeof both);
  }
  return done;
}
#endif

void widen_half(const c10::Half* narrow, float* wide, size_t count) {
  size_t done = 0;
#if defined(__x86_64__)
  static const bool kHasF16c = vector_code() != VectorCode::portable;
  if (kHasF16c) done = widen_with_f16c(narrow, wide, count);
#endif
  std::copy(narrow + done, narrow + count, wide + done);
}

void round_to_half(const float* wide, c10::Half* narrow, size_t count) {
  size_t done = 0;
#if defined(__x86_64__)
  static const bool kHasF16c = vector_code() != VectorCode::portable;
  if (kHasF16c) done = round_with_f16c(wide, narrow, count);
#endif
  std::copy(wide + done, wide + count, narrow + done);
}

}  // namespace

bool is_dense_real(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return (type == at::kFloat || type == at::kHalf || type == at::kBFloat16 ||
          type == at::kDouble) &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && tensor.is_non_overlapping_and_dense();
}

bool is_flat(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() != at::kDouble && is_dense_real(tensor);
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_cpu() && is_plain_on_any_device(tensor);
}

bool is_plain_on_any_device(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return (type == at::kFloat || type == at::kHalf || type == at::kBFloat16) &&
         tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && tensor.numel() > 0 && !tensor._fw_grad(0).defined();
}

bool is_plain_float32(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && is_plain(tensor);
}

bool same_layout(const at::Tensor& a, const at::Tensor& b) {
  const at::IntArrayRef sizes = a.sizes();
  if (sizes != b.sizes()) return false;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && a.strides()[dim] != b.strides()[dim]) return a.numel() == 0;
  }
  return true;
}

FlatValues::FlatValues(const at::Tensor& tensor)
    : data(tensor.data_ptr()), type(tensor.scalar_type()) {}

FlatValues FlatValues::to_read(const at::Tensor& tensor) {
  return {const_cast<void*>(tensor.const_data_ptr()), tensor.scalar_type()};
}

// bfloat16 is float32's upper half.
void widen_values(FlatValues narrow, float* wide, size_t count) {
  if (narrow.type == at::kHalf) {
    widen_half(static_cast<const c10::Half*>(narrow.data), wide, count);
    return;
  }
  vectorized([=, halves = static_cast<const uint16_t*>(narrow.data)] {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) wide[i] = std::bit_cast<float>(uint32_t{halves[i]} << 16U);
  });
}

void round_values(const float* wide, FlatValues narrow, size_t count) {
  if (narrow.type == at::kHalf) {
    round_to_half(wide, static_cast<c10::Half*>(narrow.data), count);
    return;
  }
  vectorized([=, halves = static_cast<uint16_t*>(narrow.data)] {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      const auto bits = std::bit_cast<uint32_t>(wide[i]);
      const uint32_t to_even = (bits + 0x7FFFU + (bits >> 16U & 1U)) >> 16U;
      const bool is_nan = static_cast<int32_t>(bits & 0x7FFFFFFFU) > 0x7F800000;
      halves[i] = static_cast<uint16_t>(is_nan ? 0x7FC0U : to_even);
    }
  });
}

void round_activations(const float* wide, FlatValues narrow, size_t count) {
  size_t done = 0;
#if defined(__x86_64__)
  static const bool kIsNative =
      vector_code() == VectorCode::avx512 && __builtin_cpu_supports("avx512bf16");
  if (kIsNative && narrow.type == at::kBFloat16)
    done = round_with_avx512(wide, static_cast<uint16_t*>(narrow.data), count);
#endif
  if (done < count) round_values(wide + done, narrow.from(done), count - done);
}

at::Tensor converted(const at::Tensor& tensor, at::ScalarType type) {
  if (!is_flat(tensor) || (tensor.scalar_type() == at::kFloat) == (type == at::kFloat))
    return tensor.to(type);
  const at::Tensor result = at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), type);
  const FlatValues from = FlatValues::to_read(tensor);
  const FlatValues to(result);
  at::parallel_for(0, tensor.numel(), 16384, [&](int64_t begin, int64_t end) {
    if (from.is_narrow()) {
      widen_values(from.from(begin), static_cast<float*>(to.data) + begin, end - begin);
    } else {
      round_values(static_cast<const float*>(from.data) + begin, to.from(begin), end - begin);
    }
  });
  return result;
}

void adopt_changes(FlatValues narrow, float* master, size_t count) {
  std::array<uint16_t, Float32Block::kSize> rounded;
  for (size_t start = 0; start < count; start += rounded.size()) {
    const size_t size = std::min(rounded.size(), count - start);
    const auto* present = static_cast<const uint16_t*>(narrow.from(start).data);
    round_values(master + start, {rounded.data(), narrow.type}, size);
    if (std::memcmp(rounded.data(), present, size * sizeof(uint16_t)) == 0) continue;
    for (size_t i = 0; i < size; ++i) {
      if (rounded[i] != present[i]) widen_values(narrow.from(start + i), master + start + i, 1);
    }
  }
}

}  // namespace fulmen::detail
