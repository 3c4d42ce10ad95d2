#pragma once

#include <limits>

// Marks arithmetic that the CPU's kernels and the GPU's both compile.
#ifdef __CUDACC__
#define FULMEN_SHARED __host__ __device__ __forceinline__
#else
#define FULMEN_SHARED [[gnu::always_inline]] inline
#endif

namespace fulmen::detail {

/// What is still to be done to gradients as they lie in memory. The update does it on its way,
/// which saves a pass for each.
struct PendingScale {
  bool is_none() const { return unscale == 1 && clip == 1 && limit == kNoLimit; }

  static constexpr double kNoLimit = std::numeric_limits<double>::infinity();
  double unscale = 1;
  double clip = 1;
  /// On each value's size.
  double limit = kNoLimit;
};

/// The same, as a kernel applies it to one value.
struct ValueScale {
  FULMEN_SHARED explicit ValueScale(const PendingScale& pending)
      : unscale(static_cast<float>(pending.unscale)),
        clip(static_cast<float>(pending.clip)),
        limit(static_cast<float>(pending.limit)) {}

  FULMEN_SHARED float operator()(float scaled) const {
    float gradient = scaled * unscale * clip;
    gradient = gradient > limit ? limit : gradient;
    return gradient < -limit ? -limit : gradient;
  }

  float unscale, clip, limit;
};

/// PyTorch's.
constexpr double kClipEpsilon = 1e-6;

/// What a clip multiplies gradients of this norm by.
FULMEN_SHARED double clip_factor(double norm, double max_norm) {
  const double factor = max_norm / (norm + kClipEpsilon);
  return factor < 1 ? factor : 1;
}

}  // namespace fulmen::detail
