#pragma once

#include <fulmen/trainer/callback.h>
#include <gtest/gtest.h>

#include "support/gpu_waits.h"

namespace fulmen::test {

/// Counts the waits from the start of each training batch to the start of the next, unless a
/// validation or an epoch's end comes between. The first batch, which may set things up, is left
/// out.
struct StepWaits : Callback {
  void on_train_start(Context& /*context*/) override { counts.clear(); }
  void on_train_epoch_start(Context& /*context*/) override { start.reset(); }
  void on_validation_start(Context& /*context*/) override { start.reset(); }
  void on_train_batch_start(Context& context, const Batch& /*batch*/, int64_t index) override {
    if (start) counts.push_back(gpu_waits() - *start);
    if (index > 0 || context.current_epoch() > 0) start = gpu_waits();
  }

  /// Of the latest fit.
  inline static std::vector<int64_t> counts;
  std::optional<int64_t> start;
};

inline testing::AssertionResult waits_in_each_step(int64_t count) {
  const std::vector<int64_t>& counts = StepWaits::counts;
  if (!counts.empty() && std::ranges::count(counts, count) == std::ssize(counts))
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the waits were " << testing::PrintToString(counts);
}

}  // namespace fulmen::test
