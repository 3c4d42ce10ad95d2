#pragma once

#include <ATen/core/Generator.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/state.h>

#include <cstdint>
#include <functional>

namespace fulmen {

/// Seeds LibTorch, and with it every loader made afterwards. Call it before building the module.
/// On the CPU, this thread's random numbers are from then on its own, whatever others draw.
void seed_everything(uint64_t seed);

namespace detail {

// backend/random.cpp defines these, since they reach into LibTorch's global state.

/// While it lives, a generator takes the place of LibTorch's default one for the CPU, on this
/// thread. An undefined one stands for that default.
class OwnGenerator {
 public:
  explicit OwnGenerator(at::Generator generator);
  /// Undefined if this thread has none.
  static at::Generator current();

 private:
  at::Generator generator_;
  Assignment<at::Generator*> in_use_;
};

/// Goes on from where this thread's random numbers stand, or else those of `seed_everything`, and
/// leaves them there. At its end they catch up with it, unless someone has used them meanwhile.
class ForkedGenerator {
 public:
  ForkedGenerator();
  ForkedGenerator(const ForkedGenerator&) = delete;
  ForkedGenerator& operator=(const ForkedGenerator&) = delete;
  ~ForkedGenerator();

  const at::Generator& get() const { return own_; }

 private:
  at::Generator source_;
  at::Tensor start_;
  at::Generator own_;
};

/// Has this thread call `action` ahead of each draw that names no generator.
void before_each_draw(std::function<void()> action);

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
