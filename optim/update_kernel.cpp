// The CPU's loop of the update.
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/optim/quantized_state.h>
#include <fulmen/optim/update_job.h>
#include <fulmen/precision/chunks.h>
#include <fulmen/precision/stochastic_rounding.h>

#include <algorithm>
#include <bit>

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

using Noise = std::array<uint32_t, Float32Block::kSize>;

void fill_noise(const UpdateJob& job, Noise& noise) {
  vectorized([bits = noise.data(), count = job.count, seed = job.seed, first = job.first_index] {
#pragma omp simd
    for (uint32_t i = 0; i < count; ++i) bits[i] = rounding_noise(seed, first + i);
  });
}

void store(Float32Block& block, FlatValues target, const UpdateJob& job, const Noise& noise) {
  if (!job.rounds_stochastically || target.type != at::kBFloat16) return block.write_back();
  vectorized([values = block.data(), halves = static_cast<uint16_t*>(target.data),
              bits = noise.data(), count = job.count] {
#pragma omp simd
    for (size_t i = 0; i < count; ++i)
      halves[i] = static_cast<uint16_t>(bfloat16_bits(std::bit_cast<uint32_t>(values[i]), bits[i]));
  });
}

// A block of one slot, in float32.
struct SlotBlock {
  SlotBlock(const UpdateJob& own, size_t number)
      : job(own),
        slot(number),
        values(job.slots[slot], job.count,
               is_coded() ? Float32Block::Use::write_only : Float32Block::Use::read) {
    if (is_coded()) decode(code_of_slot(slot), codes(), exponents(), values.data(), job.count);
  }
  void write_back(const Noise& noise) {
    if (!is_coded()) return store(values, job.slots[slot], job, noise);
    encode(code_of_slot(slot), values.data(), noise.data(), codes(), exponents(), job.count);
  }
  bool is_coded() const { return job.exponents[slot] != nullptr; }
  uint8_t* codes() const { return static_cast<uint8_t*>(job.slots[slot].data); }
  uint8_t* exponents() const { return job.exponents[slot] + job.first_index / kCodeBlock; }

  const UpdateJob& job;
  size_t slot;
  Float32Block values;
};

void run_update(const UpdateJob& whole, ValueScale pending, const auto& rule) {
  const bool has_master = whole.rounded_copy.data != nullptr;
  const bool needs_noise = whole.rounds_stochastically || whole.exponents[0] != nullptr;
  const bool converts =
      has_master || needs_noise || whole.weights.is_narrow() || whole.gradients.is_narrow();
  Noise noise;
  const size_t block_size = converts ? Float32Block::kSize : whole.count;
  for (size_t start = 0; start < whole.count; start += block_size) {
    const UpdateJob job = whole.part(start, std::min(block_size, whole.count - start));
    Float32Block weights(job.weights, job.count);
    Float32Block gradients(job.gradients, job.count);
    SlotBlock slots[] = {{job, 0}, {job, 1}, {job, 2}};
    const SlotPointers pointers = {
        {slots[0].values.data(), slots[1].values.data(), slots[2].values.data()}};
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
    if (needs_noise) fill_noise(job, noise);
    store(weights, job.weights, job, noise);
    for (SlotBlock& slot : slots) slot.write_back(noise);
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
