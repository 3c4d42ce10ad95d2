#pragma once

#include <ATen/ops/scalar_tensor.h>
#include <fulmen/trainer/hooks.h>

namespace fulmen::detail {

/// Every rank must call it.
inline bool on_any_rank(Context& context, bool own) {
  if (context.world_size() == 1) return own;
  return context.all_reduce(at::scalar_tensor(own ? 1 : 0), Reduce::max).item<bool>();
}

/// False for a batch that was passed over, or that stands in on a rank without samples.
inline bool loss_counts(const Context& context, const Loss& loss, const Batch& batch) {
  const int64_t rows = batch.size();
  return !loss.is_passed_over() && (context.world_size() == 1 || rows > 0);
}

}  // namespace fulmen::detail
