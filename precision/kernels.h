#pragma once

#include <ATen/core/Tensor.h>

#include <limits>
#include <vector>

namespace fulmen::detail {

/// Multiplies dense tensors by `factor` in place and returns the 2-norm of each, in one pass.
/// Sums are in double and in a fixed order, so a norm is finite exactly when every value is, and
/// does not depend on the number of threads. A factor of 1 writes nothing.
std::vector<double> scale_and_measure(const std::vector<at::Tensor>& tensors, double factor);

/// The norms that flat tensors would have, were they made float32 and scaled. It writes nothing.
std::vector<double> measure_as_scaled(const std::vector<at::Tensor>& tensors, double factor);

/// The p-norm of all tensors together, in double. `p` may be infinity.
double p_norm(const std::vector<at::Tensor>& tensors, double p);

/// The 2-norm of all tensors together, from the norm of each.
double combined_norm(const std::vector<double>& norms);

/// The tensor as float32, or a float32 one rounded to 16 bits: `to`, without its overhead and
/// without autograd.
at::Tensor converted(const at::Tensor& tensor, at::ScalarType type);

/// What is still to be done to gradients as they lie in memory. The update does it on its way,
/// which saves a pass for each.
struct GradientTreatment {
  bool is_none() const { return unscale == 1 && clip == 1 && limit == kNoLimit; }

  static constexpr double kNoLimit = std::numeric_limits<double>::infinity();
  double unscale = 1;
  double clip = 1;
  /// On each value's size.
  double limit = kNoLimit;
};

}  // namespace fulmen::detail
