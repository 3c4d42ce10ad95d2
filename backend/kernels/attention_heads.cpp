#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones.h>
#include <fulmen/backend/kernels/attention_heads.h>
#include <fulmen/backend/kernels/exponential.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/gemm.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/backend/kernels/visible_keys.h>

#include <atomic>
#include <cmath>
#include <cstring>

namespace fulmen::detail {
namespace {

// Contiguous rows that belong to one thread.
class Rows {
 public:
  explicit Rows(at::ScalarType type = at::kFloat) : type_(type) {}

  /// The values are unspecified afterwards.
  float* resize(int64_t rows, int64_t columns) {
    rows_ = rows;
    columns_ = columns;
    if (std::cmp_less(values_.size(), rows * columns)) values_.resize(rows * columns);
    return values_.data();
  }
  void fill_with_zeros(int64_t rows, int64_t columns) {
    std::fill_n(resize(rows, columns), rows * columns, 0);
  }
  void set_to_product(const Matrix& left, const Matrix& right) {
    if (left.columns == 0) return fill_with_zeros(left.rows, right.columns);
    float* result = resize(left.rows, right.columns);
    if (right.columns > 0) gemm(left, right, result);
  }
  /// These float32 rows in the type of `room`, which holds them if that is another.
  Matrix in_type_of(Rows& room) {
    if (room.type_ == type_) return all();
    room.resize(rows_, columns_);
    round_activations(row(0), room.values_from(0), rows_ * columns_);
    return room.all();
  }

  /// For float32 rows.
  float* row(int64_t index) { return values_.data() + index * columns_; }
  FlatValues values_from(int64_t row) {
    return FlatValues(values_.data(), type_).from(row * columns_);
  }
  Matrix part(Positions rows) { return {values_from(rows.first), rows.count, columns_, columns_}; }
  Matrix all() { return part({0, rows_}); }

 private:
  at::ScalarType type_;
  std::vector<float> values_;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
};

// A tensor of [batch, head, position, channel]. Heads are numbered as the queries' are, through
// the whole batch.
class HeadTensor {
 public:
  HeadTensor(const at::Tensor& tensor, const at::Tensor& query)
      : tensor_(tensor), values_(FlatValues::to_read(tensor)), heads_(query.size(1)) {}

  static int64_t offset(const at::Tensor& tensor, int64_t heads, int64_t head, int64_t position) {
    return head / heads * tensor.stride(0) +
           head % heads / (heads / tensor.size(1)) * tensor.stride(1) + position * tensor.stride(2);
  }

  void load(int64_t head, Positions positions, Rows& rows) const {
    rows.resize(positions.count, tensor_.size(3));
    for_each_row(head, positions, [&](int64_t index, FlatValues source, size_t size) {
      const FlatValues target = rows.values_from(index);
      if (source.type != target.type) return widen_values(source, rows.row(index), size);
      std::memcpy(target.data, source.data, size * (source.is_narrow() ? 2 : 4));
    });
  }

  void store(int64_t head, Positions positions, Rows& rows) const {
    for_each_row(head, positions, [&](int64_t index, FlatValues target, size_t size) {
      if (target.is_narrow()) return round_activations(rows.row(index), target, size);
      std::memcpy(target.data, rows.row(index), size * sizeof(float));
    });
  }

 private:
  void for_each_row(int64_t head, Positions positions, const auto& visit) const {
    const FlatValues first = values_.from(offset(tensor_, heads_, head, positions.first));
    const int64_t stride = tensor_.stride(2);
    const int64_t size = tensor_.size(3);
    for (int64_t index = 0; index < positions.count; ++index) {
      // The rows lie too far apart for the CPU to see them coming.
      for (int64_t channel = 0; channel < size && index + 8 < positions.count; channel += 16)
        __builtin_prefetch(first.from((index + 8) * stride + channel).data);
      visit(index, first.from(index * stride), size);
    }
  }

  const at::Tensor& tensor_;
  FlatValues values_;
  int64_t heads_;
};

// MurmurHash3's last step.
[[gnu::always_inline]] inline uint32_t mixed_bits(uint32_t bits) {
  bits = (bits ^ bits >> 16U) * 0x85EBCA6BU;
  bits = (bits ^ bits >> 13U) * 0xC2B2AE35U;
  return bits ^ bits >> 16U;
}

// A hash of each weight's place decides, so the backward pass needs no saved mask.
void apply_dropout(const AttentionOperands& operands, int64_t head, Positions queries,
                   Positions keys, float* weights) {
  if (operands.dropout == 0) return;
  const auto threshold = static_cast<uint32_t>(operands.dropout * 0x1p32);
  const auto factor = static_cast<float>(1 / (1 - operands.dropout));
  const auto seed = static_cast<uint64_t>(operands.seed);
  const int64_t first_row = head * operands.query.size(2) + queries.first;
  vectorized([=] {
    for (int64_t index = 0; index < queries.count; ++index) {
      const uint32_t for_row = mixed_bits(static_cast<uint32_t>(seed + first_row + index));
      const auto first = static_cast<uint32_t>((seed >> 32U) + keys.first);
      float* row = weights + index * keys.count;
#pragma omp simd
      for (int i = 0; i < static_cast<int>(keys.count); ++i)
        row[i] *= mixed_bits(for_row ^ (first + i) * 0x9E3779B9U) < threshold ? 0 : factor;
    }
  });
}

// `masked(score, i)` is the score of key i under the mask. If all are minus infinity, each weight
// is `if_none`.
[[gnu::always_inline]] inline void softmax_of_row(float* row, int count, const auto& masked,
                                                  float if_none) {
  float largest = std::numeric_limits<float>::lowest();
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < count; ++i) {
    const float score = row[i] = masked(row[i], i);
    largest = score > largest ? score : largest;
  }
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += row[i] = exponential(row[i] - largest);
  const float share = sum == 0 ? if_none : 1 / sum;
#pragma omp simd
  for (int i = 0; i < count; ++i) row[i] *= share;
}

using Span = VisibleKeys::Span;

// One thread's work space.
class HeadWorker {
 public:
  HeadWorker(const AttentionOperands& operands, const VisibleKeys& visible)
      : operands_(operands), visible_(visible) {}

  void forward(const Span& span, int64_t first, int64_t group, const HeadTensor& output) {
    for_each_block(span, first, group,
                   [&](int64_t head, Positions queries, Positions keys, Positions held) {
                     apply_dropout(operands_, head, queries, keys, weights_.row(0));
                     result_.set_to_product(weights_.in_type_of(rounded_), values_.part(held));
                     output.store(head, queries, result_);
                   });
  }

  // The weights are worked out again, since keeping them takes memory quadratic in the length.
  // The gradients of the keys and values are summed over `group` heads, from `first` on.
  void backward(const Span& span, int64_t first, int64_t group, const HeadTensor& upstream,
                const std::array<HeadTensor, 3>& out) {
    for_keys_.fill_with_zeros(span.keys.count, operands_.key.size(3));
    for_values_.fill_with_zeros(span.keys.count, operands_.value.size(3));
    for_each_block(
        span, first, group, [&](int64_t head, Positions queries, Positions keys, Positions held) {
          upstream.load(head, queries, upstream_);
          for_scores_.set_to_product(upstream_.all(), values_.part(held).t());
          apply_dropout(operands_, head, queries, keys, for_scores_.row(0));
          undo_softmax(queries.count, static_cast<int>(keys.count));
          apply_dropout(operands_, head, queries, keys, weights_.row(0));
          const Matrix for_scores = for_scores_.in_type_of(rounded_);
          result_.set_to_product(for_scores, keys_.part(held));
          out[0].store(head, queries, result_);
          if (keys.count == 0) return;
          gemm(for_scores.t(), queries_.all(), for_keys_.row(held.first), 1);
          gemm(weights_.in_type_of(rounded_).t(), upstream_.all(), for_values_.row(held.first), 1);
        });
    out[1].store(first, span.keys, for_keys_);
    out[2].store(first, span.keys, for_values_);
  }

 private:
  // Calls `use(head, queries, keys, held)` for each block of queries, once its weights are known.
  // `held` are those keys among the span's.
  void for_each_block(const Span& span, int64_t first, int64_t group, const auto& use) {
    HeadTensor(operands_.key, operands_.query).load(first, span.keys, keys_);
    HeadTensor(operands_.value, operands_.query).load(first, span.keys, values_);
    for (int64_t head = first; head < first + group; ++head) for_each_block(span, head, use);
  }

  void for_each_block(const Span& span, int64_t head, const auto& use) {
    const at::Tensor& query = operands_.query;
    // Smaller blocks leave out more of a causal mask's upper half; larger ones multiply faster.
    const int64_t block = span.keys.count <= 128 ? 32 : 64;
    for (int64_t first = span.queries.first; first < span.queries.end(); first += block) {
      const Positions queries{first, std::min(block, span.queries.end() - first)};
      Positions keys{0, 0};
      for (int64_t place = first; place < queries.end(); ++place)
        keys = joined(keys, visible_.of(span.sample, place));
      if (keys.count == 0) keys.first = span.keys.first;
      const Positions held{keys.first - span.keys.first, keys.count};
      HeadTensor(query, query).load(head, queries, queries_);
      weights_.set_to_product(queries_.all(), keys_.part(held).t());
      softmax(span.sample, head, queries, keys);
      use(head, queries, keys, held);
    }
  }

  template <class Entry>
  const Entry* mask_row(int64_t head, int64_t position) const {
    return static_cast<const Entry*>(operands_.mask.const_data_ptr()) +
           HeadTensor::offset(operands_.mask, operands_.query.size(1), head, position);
  }

  void softmax(int64_t sample, int64_t head, Positions queries, Positions keys) {
    const auto count = static_cast<int>(keys.count);
    const auto scale = static_cast<float>(operands_.scale);
    for (int64_t index = 0; index < queries.count; ++index) {
      const int64_t position = queries.first + index;
      const auto under = [=, row = weights_.row(index)](float if_none, const auto& masked) {
        vectorized([=] { softmax_of_row(row, count, masked, if_none); });
      };
      if (visible_.are_exact()) {
        const Positions own = visible_.of(sample, position);
        // Only an overflow hides a key that the mask shows, and that must be noticed.
        under(own.count > 0 ? NAN : 0, [=, first = static_cast<int>(own.first - keys.first),
                                        seen = static_cast<unsigned>(own.count)](float x, int i) {
          return static_cast<unsigned>(i - first) < seen ? x * scale : -HUGE_VALF;
        });
      } else if (operands_.mask.is_floating_point()) {
        under(0, [=, added = mask_row<float>(head, position) + keys.first](float x, int i) {
          return x * scale + added[i];
        });
      } else {
        under(0, [=, seen = mask_row<uint8_t>(head, position) + keys.first](float x, int i) {
          // As bits, since a compiler makes no vector code of a choice by bytes here.
          const uint32_t if_hidden = uint32_t{seen[i]} - 1;
          return x * scale + std::bit_cast<float>(if_hidden & std::bit_cast<uint32_t>(-HUGE_VALF));
        });
      }
    }
  }

  // From the gradient of the weights to that of the products of queries and keys.
  void undo_softmax(int64_t rows, int count) {
    vectorized([=, weights = weights_.row(0), gradients = for_scores_.row(0),
                scale = static_cast<float>(operands_.scale)] {
      for (int64_t index = 0; index < rows; ++index) {
        const float* weight = weights + index * count;
        float* gradient = gradients + index * count;
        float mean = 0;
#pragma omp simd reduction(+ : mean)
        for (int i = 0; i < count; ++i) mean += weight[i] * gradient[i];
#pragma omp simd
        for (int i = 0; i < count; ++i) gradient[i] = scale * weight[i] * (gradient[i] - mean);
      }
    });
  }

  const AttentionOperands& operands_;
  const VisibleKeys& visible_;
  // Of the factors in its products.
  at::ScalarType type_ =
      gemm_takes(operands_.query.scalar_type()) ? operands_.query.scalar_type() : at::kFloat;
  // Of the whole span.
  Rows keys_{type_}, values_{type_}, for_keys_, for_values_;
  // Of one block of queries.
  Rows queries_{type_}, upstream_{type_}, rounded_{type_}, weights_, for_scores_, result_;
};

// Spans differ in size, so each thread takes the next when it is free. No result depends on which.
// A task takes a span in `group` heads that share their keys.
void for_each_task(const AttentionOperands& operands, const VisibleKeys& visible, int64_t group,
                   const auto& work) {
  const int64_t heads = operands.query.size(1);
  const int64_t tasks = std::ssize(visible.spans()) * heads / group;
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, tasks, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    HeadWorker worker(operands, visible);
    for (int64_t task = next++; task < tasks; task = next++) {
      const Span& span = visible.spans()[task * group / heads];
      work(worker, span, span.sample * heads + task * group % heads);
    }
  });
}

// All the heads that share keys and values, if that leaves tasks enough for the threads.
int64_t heads_in_task(const AttentionOperands& operands, const VisibleKeys& visible) {
  const int64_t shared = operands.key.size(1);
  const bool has_enough =
      std::ssize(visible.spans()) * shared >= 4 * int64_t{at::get_num_threads()};
  return has_enough && operands.value.size(1) == shared ? operands.query.size(1) / shared : 1;
}

}  // namespace

void attend(const AttentionOperands& operands, const at::Tensor& output) {
  const VisibleKeys visible(operands);
  const int64_t group = heads_in_task(operands, visible);
  for_each_task(operands, visible, group, [&](HeadWorker& worker, const Span& span, int64_t head) {
    worker.forward(span, head, group, {output, operands.query});
  });
}

std::array<at::Tensor, 3> attend_backward(const AttentionOperands& operands,
                                          const at::Tensor& upstream) {
  const VisibleKeys visible(operands);
  const int64_t group = heads_in_task(operands, visible);
  const at::Tensor& query = operands.query;
  const std::array inputs{query, operands.key, operands.value};
  std::array<at::Tensor, 3> gradients;
  std::ranges::transform(inputs, gradients.begin(), [&](const at::Tensor& input) {
    if (group > 1 || input.size(1) == query.size(1))
      return with_channels_touching(at::empty_like(input));
    return at::empty({input.size(0), query.size(1), input.size(2), input.size(3)}, at::kFloat);
  });
  for_each_task(operands, visible, group, [&](HeadWorker& worker, const Span& span, int64_t head) {
    worker.backward(span, head, group, {upstream, query},
                    {{{gradients[0], query}, {gradients[1], query}, {gradients[2], query}}});
  });
  for (size_t which = 1; which < inputs.size(); ++which) {
    const int64_t heads = inputs[which].size(1);
    if (gradients[which].size(1) != heads)
      gradients[which] = gradients[which].unflatten(1, {heads, -1}).sum(2).to(query.scalar_type());
  }
  return gradients;
}

at::Tensor dropout_factors(const AttentionOperands& operands) {
  const at::Tensor& query = operands.query;
  const int64_t keys = operands.key.size(2);
  at::Tensor factors = at::ones({query.size(0), query.size(1), query.size(2), keys}, at::kFloat);
  apply_dropout(operands, 0, {0, factors.numel() / keys}, {0, keys}, factors.data_ptr<float>());
  return factors;
}

}  // namespace fulmen::detail
