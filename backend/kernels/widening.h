#pragma once

#include <c10/core/ScalarType.h>

namespace fulmen::detail {

/// Whether oneDNN has instructions for products and convolutions in this 16-bit type.
bool has_native_products(c10::ScalarType type);

/// Registers the kernels that WideningScope switches on.
void install_widening();

/// While one is alive on this thread, 16-bit products, convolutions, attention and LSTMs that the
/// CPU has no instructions for are computed in float32 and rounded back: 16 bits in and out with
/// float32 sums, as on a tensor core. LibTorch's own fallbacks are up to 50 times slower.
class WideningScope {
 public:
  WideningScope();
  WideningScope(const WideningScope&) = delete;
  WideningScope& operator=(const WideningScope&) = delete;
  ~WideningScope();
};

}  // namespace fulmen::detail
