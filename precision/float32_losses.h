#pragma once

namespace fulmen::detail {

/// Registers the kernels that Float32Losses switches on.
void install_float32_losses();

/// While an enabled one is alive on this thread, LibTorch's loss functions convert 16-bit inputs
/// to float32. Autocast does that by itself; this is for 16-bit models that run without it.
class Float32Losses {
 public:
  explicit Float32Losses(bool enabled);
  Float32Losses(const Float32Losses&) = delete;
  Float32Losses& operator=(const Float32Losses&) = delete;
  ~Float32Losses();

 private:
  bool was_included_;
  bool was_excluded_;
};

}  // namespace fulmen::detail
