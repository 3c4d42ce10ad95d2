// The CPU's loop of the update.
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/optim/update_job.h>
#include <fulmen/precision/chunks.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

template <bool writes_gradients>
void update_floats(float* weights, float* gradients, SlotPointers slots, size_t count,
                   ValueScale pending, const auto& rule) {
  vectorized([=] {
    // Copies of its own, which the compiler can see that no store changes.
    const auto own_rule = rule;
    const SlotPointers own_slots = slots;
    const ValueScale treat = pending;
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      const float gradient = treat(gradients[i]);
      if constexpr (writes_gradients) gradients[i] = gradient;
      weights[i] = own_rule(weights[i], gradient, own_slots, i);
    }
  });
}

void run_update(const UpdateJob& whole, ValueScale pending, const auto& rule) {
  const bool has_master = whole.rounded_copy.data != nullptr;
  const bool converts = has_master || whole.weights.is_narrow() || whole.gradients.is_narrow();
  const size_t block_size = converts ? Float32Block::kSize : whole.count;
  for (size_t start = 0; start < whole.count; start += block_size) {
    const UpdateJob job = whole.part(start, std::min(block_size, whole.count - start));
    Float32Block weights(job.weights, job.count);
    Float32Block gradients(job.gradients, job.count);
    Float32Block slots[] = {
        {job.slots[0], job.count}, {job.slots[1], job.count}, {job.slots[2], job.count}};
    const SlotPointers pointers = {{slots[0].data(), slots[1].data(), slots[2].data()}};
    if (has_master) adopt_changes(job.rounded_copy, weights.data(), job.count);
    if (job.treated_gradients.data != nullptr) {
      update_floats<true>(weights.data(), gradients.data(), pointers, job.count, pending, rule);
      if (job.treated_gradients.data == job.gradients.data) {
        gradients.write_back();
      } else {
        std::copy_n(gradients.data(), job.count, static_cast<float*>(job.treated_gradients.data));
      }
    } else {
      update_floats<false>(weights.data(), gradients.data(), pointers, job.count, pending, rule);
    }
    weights.write_back();
    for (const Float32Block& slot : slots) slot.write_back();
    if (has_master) round_values(weights.data(), job.rounded_copy, job.count);
  }
}

}  // namespace

void update_on_cpu(const std::vector<UpdateJob>& jobs, const PendingScale& pending,
                   bool on_one_thread) {
  Chunks chunks;
  for (size_t index = 0; index < jobs.size(); ++index) chunks.add(index, jobs[index].count);
  const auto order = on_one_thread ? Chunks::Order::forward_on_one_thread : Chunks::Order::backward;
  chunks.run(order, [&](const Chunks::Chunk& chunk, size_t /*number*/) {
    const UpdateJob job = jobs[chunk.tensor].part(chunk.start, chunk.count);
    job.with_rule([&](const auto& rule) { run_update(job, ValueScale(pending), rule); });
  });
}

}  // namespace fulmen::detail
