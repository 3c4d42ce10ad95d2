#pragma once

#include <ATen/core/Tensor.h>

// An optimizer's averages in one byte for each value. A code is a small float: the first three bits
// of float32's mantissa, and an exponent that counts down from the largest in its block. Codes are
// rounded stochastically, or an average that moves by 0.1% in a step would never move.
namespace fulmen::detail {

/// Neighbours in memory that share an exponent.
constexpr size_t kCodeBlock = 256;
constexpr int64_t kFewestCodedValues = 4096;

enum class Code : uint8_t {
  /// A sign, and 16 powers of two. Smaller values are 0.
  with_sign,
  /// For squares: 32 powers of two. Smaller values are raised, which only shortens their steps.
  positive,
};
/// Adam's first slot is the mean, and the others are squares.
constexpr Code code_of_slot(size_t slot) { return slot == 0 ? Code::with_sign : Code::positive; }

/// On the CPU. The values start at a block's start.
void decode(Code code, const uint8_t* codes, const uint8_t* exponents, float* values, size_t count);
void encode(Code code, const float* values, const uint32_t* noise, uint8_t* codes,
            uint8_t* exponents, size_t count);

/// The same in ATen's operations, on any device. Values have the layout of the codes.
at::Tensor decoded(Code code, const at::Tensor& codes, const at::Tensor& exponents);
/// The noise is flat. If `skips`, a float32 flag, is defined and set, nothing changes.
void encode(Code code, const at::Tensor& values, const at::Tensor& codes,
            const at::Tensor& exponents, const at::Tensor& noise, const at::Tensor& skips = {});

/// Those of codes that are all 0.
at::Tensor exponents_for(const at::Tensor& codes);

}  // namespace fulmen::detail
