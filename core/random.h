#pragma once

#include <fulmen/core/state.h>

#include <cstdint>

namespace fulmen {

/// Seeds LibTorch, and with it every loader made afterwards. Call it before building the module.
void seed_everything(uint64_t seed);

namespace detail {

uint64_t global_seed();
/// The state of the CPU's generator, and of the device's.
State random_state(c10::Device device);
/// A generator that `state` lacks is left as it is.
void restore_random_state(const State& state, c10::Device device);
/// Gives both generators a stream of their own, which follows from the CPU's state and `branch`.
void branch_random_state(uint64_t branch, c10::Device device);

/// A well-mixed number that depends on both arguments alone, on every platform.
constexpr uint64_t mix(uint64_t seed, uint64_t value) {
  // The constants are SplitMix64's.
  uint64_t bits = seed + (value + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31U);
}

}  // namespace detail
}  // namespace fulmen
