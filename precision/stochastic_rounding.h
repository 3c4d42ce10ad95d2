#pragma once

#include <c10/core/Device.h>
#include <fulmen/precision/pending_scale.h>

#include <cstdint>
#include <vector>

namespace at {
class Tensor;
}

// A value is rounded up with the chance of its distance from the value below, so that a change of
// less than half a step still counts on average.
namespace fulmen::detail {

/// Random bits for the value at `index`. They depend on nothing else, so not on the threads.
FULMEN_SHARED uint32_t rounding_noise(uint32_t seed, uint32_t index) {
  uint32_t bits = index * 0x9E3779B1U + seed;
  bits = (bits ^ (bits >> 16U)) * 0x7FEB352DU;
  bits = (bits ^ (bits >> 15U)) * 0x846CA68BU;
  return bits ^ (bits >> 16U);
}

/// bfloat16 is float32's upper half: this adds noise to the lower half, and then cuts that off.
FULMEN_SHARED uint32_t bfloat16_bits(uint32_t float32_bits, uint32_t noise) {
  const bool is_nan = static_cast<int32_t>(float32_bits & 0x7FFFFFFFU) > 0x7F800000;
  return is_nan ? 0x7FC0U : (float32_bits + (noise & 0xFFFFU)) >> 16U;
}

/// Values from the index `first` on, and their seed.
struct NoiseStretch {
  int64_t count;
  uint64_t seed;
  int64_t first = 0;
};

// The same two in ATen's operations, on any device.
/// int32, with one stretch after the other.
at::Tensor rounding_noise(const std::vector<NoiseStretch>& stretches, c10::Device device);
/// Leaves a float32 tensor with values of bfloat16. The noise is flat.
void round_stochastically(const at::Tensor& values, const at::Tensor& noise);

}  // namespace fulmen::detail
