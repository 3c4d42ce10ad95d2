#pragma once

#include <c10/core/ScalarType.h>

#include <array>

namespace at {
class Tensor;
}

namespace fulmen::detail {

/// Whether the tensor is of real floating-point numbers, and fills one stretch of memory.
bool is_dense_real(const at::Tensor& tensor);
/// Whether it is also on the CPU, and no wider than float32.
bool is_flat(const at::Tensor& tensor);
/// Whether a kernel of ours can read the tensor through its strides: it is on the CPU, no wider
/// than float32, not empty, and carries no forward-mode derivative.
bool is_plain(const at::Tensor& tensor);
bool is_plain_on_any_device(const at::Tensor& tensor);
bool is_plain_float32(const at::Tensor& tensor);
/// Whether the same place in both stretches holds the same element.
bool same_layout(const at::Tensor& a, const at::Tensor& b);

/// The values of such a tensor, in the order of memory.
struct FlatValues {
  FlatValues() = default;
  FlatValues(void* start, c10::ScalarType dtype) : data(start), type(dtype) {}
  explicit FlatValues(const at::Tensor& tensor);
  /// For a tensor that is only read. Unlike the constructor, it does not count as a write.
  static FlatValues to_read(const at::Tensor& tensor);

  bool is_narrow() const { return type != c10::kFloat; }
  FlatValues from(size_t index) const {
    const size_t size = type == c10::kByte ? 1 : is_narrow() ? 2 : 4;
    return {data != nullptr ? static_cast<char*>(data) + index * size : nullptr, type};
  }

  void* data = nullptr;
  c10::ScalarType type = c10::kFloat;
};

void widen_values(FlatValues narrow, float* wide, size_t count);
/// Rounds to the nearest, as LibTorch does.
void round_values(const float* wide, FlatValues narrow, size_t count);
/// The same, but faster where a CPU has an instruction for it, which takes subnormal numbers for 0.
void round_activations(const float* wide, FlatValues narrow, size_t count);
/// Where a 16-bit value is no longer its master rounded, the master takes that value.
void adopt_changes(FlatValues narrow, float* master, size_t count);

/// The tensor as float32, or a float32 one rounded to 16 bits: `to`, without its overhead and
/// without autograd.
at::Tensor converted(const at::Tensor& tensor, at::ScalarType type);

/// Shows values of any of the types as float32, so that a kernel is written only once. 16-bit ones
/// pass through a buffer that stays in the first-level cache.
class Float32Block {
 public:
  static constexpr size_t kSize = 512;

  enum class Use : uint8_t { read, write_only };

  /// 16-bit values must number at most kSize.
  Float32Block(FlatValues values, size_t count, Use use = Use::read)
      : values_(values), count_(count) {
    if (values.is_narrow() && use == Use::read) widen_values(values, buffer_.data(), count);
  }

  float* data() { return values_.is_narrow() ? buffer_.data() : static_cast<float*>(values_.data); }
  void write_back() const {
    if (values_.is_narrow()) round_values(buffer_.data(), values_, count_);
  }

 private:
  FlatValues values_;
  size_t count_;
  alignas(64) std::array<float, kSize> buffer_;
};

}  // namespace fulmen::detail
