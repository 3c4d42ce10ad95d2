#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>
#include <fulmen/backend/kernels/widening.h>

#include <optional>

namespace fulmen {

/// Turns autocast on for this thread until the guard ends, like Python's `torch.autocast`.
/// With no `dtype` it turns autocast off, for a part of a model that needs float32.
class [[nodiscard]] AutocastGuard {
 public:
  AutocastGuard(c10::DeviceType device, std::optional<c10::ScalarType> dtype);
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard();

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  bool was_caching_;
  c10::ScalarType previous_dtype_;
  detail::WideningScope widening_;
};

}  // namespace fulmen
