#pragma once

#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/optim/update_rules.h>

#include <vector>

namespace fulmen::detail {

/// A stretch of one parameter, with all that its update reads and writes.
struct UpdateJob {
  UpdateJob part(size_t start, size_t size) const {
    UpdateJob job = *this;
    job.count = size;
    for (FlatValues* values :
         {&job.weights, &job.rounded_copy, &job.gradients, &job.treated_gradients})
      *values = values->from(start);
    for (FlatValues& slot : job.slots) slot = slot.from(start);
    job.first_index += static_cast<uint32_t>(start);
    return job;
  }

  template <class Run>
  FULMEN_SHARED void with_rule(const Run& run) const {
    rule.visit(slots[0].data != nullptr, slots[1].data != nullptr, slots[2].data != nullptr, run);
  }

  size_t count = 0;
  /// The master, if there is one. The model's own values are then `rounded_copy`.
  FlatValues weights;
  FlatValues rounded_copy;
  FlatValues gradients;
  FlatValues slots[3];
  /// Where to leave them, if anywhere: in their own place, or in float32 if they came in 16 bits.
  FlatValues treated_gradients;
  UpdateRule rule{};
  /// For slots of 8-bit codes. They are those of the whole parameter.
  uint8_t* exponents[3] = {};
  /// Whether bfloat16 weights and slots are rounded stochastically.
  bool rounds_stochastically = false;
  /// For `rounding_noise`. The index is the first value's, in the whole parameter.
  uint32_t seed = 0;
  uint32_t first_index = 0;
};

/// The update on the CPU's threads, in one pass over memory.
void update_on_cpu(const std::vector<UpdateJob>& jobs, const PendingScale& pending,
                   bool on_one_thread);

}  // namespace fulmen::detail
