#pragma once

#include <fulmen/precision/flat_values.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/vector_code.h>

#include <algorithm>

// The loop of stage 6, which each optimizer fills in with its rule for one value.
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
    return job;
  }

  size_t count = 0;
  /// The master, if there is one. The model's own values are then `rounded_copy`.
  FlatValues weights;
  FlatValues rounded_copy;
  FlatValues gradients;
  std::array<FlatValues, 3> slots;
  GradientTreatment treatment;
  /// Where to leave them, if anywhere: in their own place, or in float32 if they came in 16 bits.
  FlatValues treated_gradients;
  /// Counts this update.
  int64_t step = 0;
  bool slots_are_new = false;
};

/// The gradient of the objective: negated to maximize, plus the L2 penalty.
struct Penalty {
  Penalty(bool maximize, double weight_decay)
      : sign(maximize ? -1 : 1), decay(static_cast<float>(weight_decay)) {}
  [[gnu::always_inline]] float operator()(float gradient, float weight) const {
    return sign * gradient + (decay != 0 ? decay * weight : 0);
  }

  float sign;
  float decay;
};

/// A rule's view of the state. Only the slots that it uses may be touched.
using SlotPointers = std::array<float*, 3>;

template <bool writes_gradients>
void update_floats(float* weights, float* gradients, SlotPointers slots, const UpdateJob& job,
                   const auto& rule) {
  vectorized([=, count = job.count, treatment = job.treatment] {
    // Copies of its own, which the compiler can see that no store changes.
    const auto own_rule = rule;
    const SlotPointers own_slots = slots;
    const auto unscale = static_cast<float>(treatment.unscale);
    const auto clip = static_cast<float>(treatment.clip);
    const auto limit = static_cast<float>(treatment.limit);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      float gradient = gradients[i] * unscale * clip;
      gradient = gradient > limit ? limit : gradient;
      gradient = gradient < -limit ? -limit : gradient;
      if constexpr (writes_gradients) gradients[i] = gradient;
      weights[i] = own_rule(weights[i], gradient, own_slots, i);
    }
  });
}

/// `rule(weight, gradient, slots, index)` updates the slots at that index, and returns the new
/// weight.
void run_update(const UpdateJob& whole, const auto& rule) {
  const bool has_master = whole.rounded_copy.data != nullptr;
  const bool converts = has_master || whole.weights.is_narrow() || whole.gradients.is_narrow();
  const size_t block_size = converts ? Float32Block::kSize : whole.count;
  for (size_t start = 0; start < whole.count; start += block_size) {
    const UpdateJob job = whole.part(start, std::min(block_size, whole.count - start));
    Float32Block weights(job.weights, job.count);
    Float32Block gradients(job.gradients, job.count);
    Float32Block slots[] = {
        {job.slots[0], job.count}, {job.slots[1], job.count}, {job.slots[2], job.count}};
    const SlotPointers pointers = {slots[0].data(), slots[1].data(), slots[2].data()};
    if (has_master) adopt_changes(job.rounded_copy, weights.data(), job.count);
    if (job.treated_gradients.data != nullptr) {
      update_floats<true>(weights.data(), gradients.data(), pointers, job, rule);
      if (job.treated_gradients.data == job.gradients.data) {
        gradients.write_back();
      } else {
        std::copy_n(gradients.data(), job.count, static_cast<float*>(job.treated_gradients.data));
      }
    } else {
      update_floats<false>(weights.data(), gradients.data(), pointers, job, rule);
    }
    weights.write_back();
    for (const Float32Block& slot : slots) slot.write_back();
    if (has_master) round_values(weights.data(), job.rounded_copy, job.count);
  }
}

/// Calls `next` with the flag as a constant, so that a loop is compiled without the branch.
void with_constant(bool flag, const auto& next) {
  flag ? next(std::true_type()) : next(std::false_type());
}

}  // namespace fulmen::detail
