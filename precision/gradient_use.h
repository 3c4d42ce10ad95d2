#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>

namespace fulmen::detail {

/// Who has been at a parameter's gradient. The values cannot show that: LibTorch's optimizers leave
/// a gradient as it is, and a plain `backward()` leaves one that looks like any other.
struct GradientUse {
  /// Set by each call of `grad()` or `mutable_grad()`.
  std::atomic<bool> was_read = false;
  /// `plain_gradients()` as it was when a plain `backward()` added to this one, or 0 if fulmen's
  /// backward pass has done so since.
  std::atomic<uint64_t> plain_number = 0;
  /// While a guard watches a gradient on a GPU, its first reader leaves the two norms here.
  std::atomic<int> watchers = 0;
  at::Tensor norms_before;
};

/// Those of its gradient and of its values, without waiting for them.
at::Tensor gradient_and_weight_norms(const at::Tensor& parameter, const at::Tensor& gradient);

/// False while a guard reads the gradients itself.
bool& records_norms();

/// Keeps that record from now on. A parameter that is a view of another tensor cannot have one.
void track_gradient_use(const at::Tensor& parameter);
/// Null if there is none.
GradientUse* gradient_use(const at::Tensor& parameter);

/// How often a plain `backward()` has reached a tracked parameter in this process.
uint64_t plain_gradients();

/// While one lives, no backward pass counts as plain.
struct OwnBackward {
  OwnBackward();
  OwnBackward(const OwnBackward&) = delete;
  OwnBackward& operator=(const OwnBackward&) = delete;
  ~OwnBackward();
};

}  // namespace fulmen::detail
