#pragma once

namespace fulmen::detail {

/// Registers the kernels that WideningScope switches on. Only 16-bit runs call this, so that
/// other programs keep LibTorch's dispatch table as it is.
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
