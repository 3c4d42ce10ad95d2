#pragma once

#include <fulmen/backend/interception.h>

// On a GPU, each of these waits for it.
namespace fulmen::detail {

/// True for a tensor that holds no floating-point values.
bool is_finite(const at::Tensor& tensor);
bool are_finite(const Operands& values);

/// The lowest and the highest of some values, and of 0.
struct ValueRange {
  ValueRange() = default;
  explicit ValueRange(const at::Tensor& tensor);
  /// Of the tensors and the numbers.
  explicit ValueRange(const Operands& values);

  /// Whether it has NaN, or an infinity of a sign, that `inputs` cannot have passed on.
  bool is_worse_than(const ValueRange& inputs) const;
  double largest() const { return std::max(-low, high); }

  double low = 0;
  double high = 0;
  bool has_nan = false;
};

/// The smallest value that float16 rounds to infinity.
constexpr double kFloat16Overflow = 65520;

/// Whether a finite value in it is infinite in float16.
bool is_beyond_float16(const at::Tensor& tensor);

}  // namespace fulmen::detail
