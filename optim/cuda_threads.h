#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <fulmen/optim/update_job.h>
#include <fulmen/precision/stochastic_rounding.h>

#include <cstring>

// What one thread of our CUDA kernels does. It compiles for the host too, so that the simulated GPU
// can run all but the sums across threads.
namespace fulmen::detail::cuda {

constexpr size_t kThreads = 256;
/// A thread takes this many neighbours at once, with one load where they are aligned.
constexpr size_t kWidth = 4;
/// The values of one block.
constexpr size_t kBlockValues = kThreads * kWidth * 4;

/// A row of the table that a launch works through.
template <class Job>
struct Row {
  size_t first_block;
  Job job;
};

struct MeasureJob {
  size_t count;
  FlatValues values;
};

struct MeasureLaunch {
  const Row<MeasureJob>* rows;
  size_t row_count;
  size_t blocks;
  float unscale;
  double max_norm;
  /// One for each block.
  double* sums;
  /// Starts at 0.
  unsigned* blocks_done;
  // The parts of a DeviceGradStats.
  double* findings;
  float* non_finite;
  double* clip;
};

struct UpdateLaunch {
  const Row<UpdateJob>* rows;
  size_t row_count;
  size_t blocks;
  PendingScale pending;
  // Null where there is no DeviceGradStats, or it has no such part.
  const float* non_finite;
  const double* clip;
};

// In cuda_kernels.cu. They queue on the current stream.
void launch(const MeasureLaunch& work);
void launch(const UpdateLaunch& work);

/// The last row that starts at or before the block, which passes over empty tensors.
template <class Launch>
FULMEN_SHARED size_t row_of(const Launch& work, size_t block) {
  size_t low = 0;
  for (size_t high = work.row_count; high - low > 1;) {
    const size_t middle = low + (high - low) / 2;
    (work.rows[middle].first_block <= block ? low : high) = middle;
  }
  return low;
}

template <class T>
struct alignas(sizeof(T) * kWidth) Pack {
  T values[kWidth];
};

/// Up to kWidth neighbours.
struct Place {
  size_t start;
  size_t count;
};

template <class T>
FULMEN_SHARED bool is_whole_pack(const T* first, Place place) {
  return place.count == kWidth && reinterpret_cast<uintptr_t>(first) % alignof(Pack<T>) == 0;
}

template <class T>
FULMEN_SHARED Pack<float> load_as(const void* data, Place place) {
  const T* first = static_cast<const T*>(data) + place.start;
  Pack<float> wide{};
  if (is_whole_pack(first, place)) {
    const Pack<T> pack = *reinterpret_cast<const Pack<T>*>(first);
    for (size_t i = 0; i < kWidth; ++i) wide.values[i] = static_cast<float>(pack.values[i]);
    return wide;
  }
  // A fixed count, so that the loop unrolls and the values stay in registers.
  for (size_t i = 0; i < kWidth; ++i) {
    if (i < place.count) wide.values[i] = static_cast<float>(first[i]);
  }
  return wide;
}

template <class T>
FULMEN_SHARED void store_as(void* data, Place place, const Pack<float>& wide) {
  T* first = static_cast<T*>(data) + place.start;
  Pack<T> pack;
  for (size_t i = 0; i < kWidth; ++i) pack.values[i] = static_cast<T>(wide.values[i]);
  if (is_whole_pack(first, place)) {
    *reinterpret_cast<Pack<T>*>(first) = pack;
    return;
  }
  for (size_t i = 0; i < kWidth; ++i) {
    if (i < place.count) first[i] = pack.values[i];
  }
}

/// Zeros where there are no values.
FULMEN_SHARED Pack<float> load(FlatValues values, Place place) {
  if (values.data == nullptr) return {};
  if (values.type == c10::ScalarType::Float) return load_as<float>(values.data, place);
  if (values.type == c10::ScalarType::Half) return load_as<c10::Half>(values.data, place);
  return load_as<c10::BFloat16>(values.data, place);
}

FULMEN_SHARED void store(FlatValues values, Place place, const Pack<float>& wide) {
  if (values.data == nullptr) return;
  if (values.type == c10::ScalarType::Float) {
    store_as<float>(values.data, place, wide);
  } else if (values.type == c10::ScalarType::Half) {
    store_as<c10::Half>(values.data, place, wide);
  } else {
    store_as<c10::BFloat16>(values.data, place, wide);
  }
}

/// The thread's `round`th place in a block. Neighbouring threads get neighbouring places.
template <class Job>
FULMEN_SHARED Place place_of(const Row<Job>& row, size_t block, size_t thread, size_t round) {
  const size_t start =
      (block - row.first_block) * kBlockValues + (round * kThreads + thread) * kWidth;
  const size_t left = start < row.job.count ? row.job.count - start : 0;
  return {start, left < kWidth ? left : kWidth};
}

constexpr size_t kRounds = kBlockValues / kThreads / kWidth;

/// The check: the thread's part of its block's sum of squares.
FULMEN_SHARED double squares_of_thread(const MeasureLaunch& work, size_t block, size_t thread) {
  const Row<MeasureJob> row = work.rows[row_of(work, block)];
  double sum = 0;
  for (size_t round = 0; round < kRounds; ++round) {
    for (const float scaled : load(row.job.values, place_of(row, block, thread, round)).values) {
      const double gradient = scaled * work.unscale;
      sum += gradient * gradient;
    }
  }
  return sum;
}

FULMEN_SHARED bool is_finite_sum(double squares) { return squares < HUGE_VAL; }

/// The check's end, once every block's sum is in.
FULMEN_SHARED void conclude(const MeasureLaunch& work, double squares, size_t first_bad_block) {
  const double norm = sqrt(squares);
  work.findings[0] = norm;
  work.findings[1] = static_cast<double>(row_of(work, first_bad_block));
  *work.non_finite = is_finite_sum(squares) ? 0.0F : 1.0F;
  *work.clip = work.max_norm == 0 ? 1 : clip_factor(norm, work.max_norm);
}

struct ThreadUpdate {
  template <class Rule>
  FULMEN_SHARED void operator()(const Rule& rule) const {
    for (size_t round = 0; round < kRounds; ++round) {
      const Place place = place_of(row, block, thread, round);
      if (place.count > 0) update(row.job, place, rule);
    }
  }

  template <class Rule>
  FULMEN_SHARED void update(const UpdateJob& job, Place place, const Rule& rule) const {
    Pack<float> weights = load(job.weights, place);
    Pack<float> gradients = load(job.gradients, place);
    Pack<float> slots[] = {load(job.slots[0], place), load(job.slots[1], place),
                           load(job.slots[2], place)};
    if (job.rounded_copy.data != nullptr) adopt(job.rounded_copy, place, weights);
    for (size_t i = 0; i < kWidth; ++i) {
      gradients.values[i] = treat(gradients.values[i]);
      weights.values[i] = rule(weights.values[i], gradients.values[i],
                               {{slots[0].values, slots[1].values, slots[2].values}}, i);
    }
    if (job.rounds_stochastically) {
      round(job, job.weights, place, weights);
      for (size_t slot = 0; slot < 3; ++slot) round(job, job.slots[slot], place, slots[slot]);
    }
    store(job.treated_gradients, place, gradients);
    store(job.weights, place, weights);
    store(job.rounded_copy, place, weights);
    for (size_t slot = 0; slot < 3; ++slot) store(job.slots[slot], place, slots[slot]);
  }

  FULMEN_SHARED static void round(const UpdateJob& job, FlatValues target, Place place,
                                  Pack<float>& pack) {
    if (target.type != c10::ScalarType::BFloat16) return;
    for (size_t i = 0; i < kWidth; ++i) {
      uint32_t bits = 0;
      memcpy(&bits, &pack.values[i], sizeof bits);
      const auto index = static_cast<uint32_t>(job.first_index + place.start + i);
      bits = bfloat16_bits(bits, rounding_noise(job.seed, index)) << 16U;
      memcpy(&pack.values[i], &bits, sizeof bits);
    }
  }

  /// Where a 16-bit value is no longer its master rounded, the master takes that value.
  FULMEN_SHARED static void adopt(FlatValues narrow, Place place, Pack<float>& masters) {
    const Pack<float> present = load(narrow, place);
    for (size_t i = 0; i < kWidth; ++i) {
      const float rounded = narrow.type == c10::ScalarType::Half
                                ? static_cast<float>(c10::Half(masters.values[i]))
                                : static_cast<float>(c10::BFloat16(masters.values[i]));
      if (rounded != present.values[i]) masters.values[i] = present.values[i];
    }
  }

  const Row<UpdateJob>& row;
  size_t block;
  size_t thread;
  ValueScale treat;
};

/// The update.
FULMEN_SHARED void update_of_thread(const UpdateLaunch& work, const Row<UpdateJob>& row,
                                    size_t block, size_t thread) {
  if (work.non_finite != nullptr && *work.non_finite != 0) return;
  PendingScale pending = work.pending;
  if (work.clip != nullptr) pending.clip *= *work.clip;
  row.job.with_rule(ThreadUpdate{row, block, thread, ValueScale(pending)});
}

}  // namespace fulmen::detail::cuda
