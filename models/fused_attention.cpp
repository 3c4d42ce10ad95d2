#include <ATen/Parallel.h>
#include <fulmen/core/error.h>
#include <fulmen/kernels/exponential.h>
#include <fulmen/kernels/flat_values.h>
#include <fulmen/kernels/vector_code.h>
#include <fulmen/models/fused_attention.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <cstring>

namespace fulmen::detail {
namespace {

// Beyond this, a head's scores outgrow the second-level cache.
constexpr int64_t kLongestFusedContext = 256;
// A tile of a product, which stays in registers.
constexpr size_t kTileRows = 4;
constexpr size_t kTileColumns = 16;

// Zeros pad it to whole tiles.
struct Matrix {
  Matrix(size_t height, size_t width)
      : rows(padded(height)), columns(padded(width)), values(rows * columns) {}
  static size_t padded(size_t size) {
    return (size + kTileColumns - 1) / kTileColumns * kTileColumns;
  }
  float* row(size_t index) { return values.data() + index * columns; }

  size_t rows;
  size_t columns;
  std::vector<float> values;
};

// Which part of a product the causal mask leaves.
enum class Triangle : uint8_t {
  /// Only the lower triangle of the result is needed.
  result,
  /// The left factor is lower triangular.
  left,
  /// It is too, and is to be transposed.
  left_transposed,
};

template <Triangle triangle>
[[gnu::always_inline]] inline void multiply_tile(Matrix& left, Matrix& right, Matrix& result,
                                                 size_t row, size_t column) {
  using Eight [[gnu::vector_size(32)]] = float;
  constexpr bool kTransposed = triangle == Triangle::left_transposed;
  const size_t last_k = triangle == Triangle::left ? row + kTileRows : right.rows;
  Eight sums[kTileRows][2] = {};
  for (size_t k = kTransposed ? row : 0; k < last_k; ++k) {
    Eight low;
    Eight high;
    std::memcpy(&low, right.row(k) + column, sizeof low);
    std::memcpy(&high, right.row(k) + column + 8, sizeof high);
    for (size_t r = 0; r < kTileRows; ++r) {
      const float factor = kTransposed ? left.row(k)[row + r] : left.row(row + r)[k];
      sums[r][0] += factor * low;
      sums[r][1] += factor * high;
    }
  }
  float* const corner = result.row(row) + column;
  const size_t stride = result.columns;
  for (size_t r = 0; r < kTileRows; ++r) {
    const Eight low = sums[r][0];
    const Eight high = sums[r][1];
    std::memcpy(corner + r * stride, &low, sizeof low);
    std::memcpy(corner + r * stride + 8, &high, sizeof high);
  }
}

template <Triangle triangle>
void multiply(Matrix& left, Matrix& right, Matrix& result) {
  vectorized([&] {
    for (size_t row = 0; row < result.rows; row += kTileRows) {
      const size_t last_column = triangle == Triangle::result ? row + kTileRows : result.columns;
      for (size_t column = 0; column < last_column; column += kTileColumns)
        multiply_tile<triangle>(left, right, result, row, column);
    }
  });
}

void transpose(Matrix& from, Matrix& to) {
  using Four [[gnu::vector_size(16)]] = float;
  for (size_t row = 0; row < from.rows; row += 4) {
    for (size_t column = 0; column < from.columns; column += 4) {
      Four lines[4];
      for (size_t r = 0; r < 4; ++r)
        std::memcpy(&lines[r], from.row(row + r) + column, sizeof(Four));
      for (size_t c = 0; c < 4; ++c) {
        const Four line = {lines[0][c], lines[1][c], lines[2][c], lines[3][c]};
        std::memcpy(to.row(column + c) + row, &line, sizeof line);
      }
    }
  }
}

// Where one head's channels lie in a tensor: from `first`, at each position.
struct HeadSlice {
  FlatValues first;
  size_t stride;
};

// One thread's work space, for one head of one sample at a time.
class Head {
 public:
  Head(size_t length, size_t size)
      : length_(length), size_(size), scale_(1 / std::sqrt(static_cast<float>(size))) {}

  void forward(const std::array<HeadSlice, 3>& inputs, HeadSlice output) {
    for (const HeadSlice& slice : {inputs[0], inputs[1], inputs[2], output}) prefetch(slice);
    weigh(inputs);
    multiply<Triangle::left>(weights_, values_, result_);
    store_result(output);
  }

  // The weights are worked out again, which is cheaper than keeping them.
  void backward(const std::array<HeadSlice, 3>& inputs, HeadSlice upstream,
                const std::array<HeadSlice, 3>& gradients) {
    for (const HeadSlice& slice : inputs) prefetch(slice);
    weigh(inputs);
    for (const HeadSlice& slice : {upstream, gradients[2]}) prefetch(slice);
    transpose(values_, transposed_);
    load(upstream, upstream_);
    multiply<Triangle::left_transposed>(weights_, upstream_, result_);
    store_result(gradients[2]);
    for (const HeadSlice& slice : {gradients[0], gradients[1]}) prefetch(slice);
    multiply<Triangle::result>(upstream_, transposed_, slopes_);
    undo_softmax();
    multiply<Triangle::left>(slopes_, keys_, result_);
    store_result(gradients[0]);
    multiply<Triangle::left_transposed>(slopes_, queries_, result_);
    store_result(gradients[1]);
  }

 private:
  // The rows lie too far apart for the CPU to see them coming.
  void prefetch(HeadSlice slice) const {
    for (size_t position = 0; position < length_; ++position) {
      for (size_t channel = 0; channel < size_; channel += 16)
        __builtin_prefetch(slice.first.from(position * slice.stride + channel).data);
    }
  }

  void load(HeadSlice slice, Matrix& matrix) const {
    for (size_t position = 0; position < length_; ++position) {
      const FlatValues source = slice.first.from(position * slice.stride);
      if (source.is_narrow()) {
        widen_values(source, matrix.row(position), size_);
      } else {
        std::memcpy(matrix.row(position), source.data, size_ * sizeof(float));
      }
    }
  }

  void store_result(HeadSlice slice) {
    for (size_t position = 0; position < length_; ++position) {
      const FlatValues target = slice.first.from(position * slice.stride);
      if (target.is_narrow()) {
        round_values(result_.row(position), target, size_);
      } else {
        std::memcpy(target.data, result_.row(position), size_ * sizeof(float));
      }
    }
  }

  void weigh(const std::array<HeadSlice, 3>& inputs) {
    load(inputs[0], queries_);
    load(inputs[1], keys_);
    load(inputs[2], values_);
    transpose(keys_, transposed_);
    multiply<Triangle::result>(queries_, transposed_, weights_);
    vectorized([all = weights_.row(0), stride = weights_.columns,
                length = static_cast<int>(length_), scale = scale_] {
      for (int position = 0; position < length; ++position) {
        float* row = all + position * stride;
        const auto end = static_cast<int>(Matrix::padded(position + 1));
        float largest = -HUGE_VALF;
#pragma omp simd reduction(max : largest)
        for (int i = 0; i < end; ++i) {
          const float score = row[i] * scale;
          row[i] = i <= position ? score : -HUGE_VALF;
          largest = row[i] > largest ? row[i] : largest;
        }
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int i = 0; i < end; ++i) sum += row[i] = exponential(row[i] - largest);
        const float share = 1 / sum;
#pragma omp simd
        for (int i = 0; i < end; ++i) row[i] *= share;
      }
    });
    clear_padding(weights_);
  }

  void undo_softmax() {
    vectorized([weights = weights_.row(0), slopes = slopes_.row(0), stride = weights_.columns,
                length = length_, scale = scale_] {
      for (size_t position = 0; position < length; ++position) {
        const float* weight = weights + position * stride;
        float* slope = slopes + position * stride;
        const size_t end = Matrix::padded(position + 1);
        float mean = 0;
#pragma omp simd reduction(+ : mean)
        for (size_t i = 0; i < end; ++i) mean += weight[i] * slope[i];
#pragma omp simd
        for (size_t i = 0; i < end; ++i) slope[i] = scale * weight[i] * (slope[i] - mean);
      }
    });
    clear_padding(slopes_);
  }

  void clear_padding(Matrix& scores) const {
    std::fill(scores.row(length_), scores.row(scores.rows), 0);
  }

  size_t length_;
  size_t size_;
  float scale_;
  Matrix queries_{length_, size_}, keys_{queries_}, values_{queries_}, upstream_{queries_},
      result_{queries_};
  Matrix transposed_{size_, length_};
  Matrix weights_{length_, length_}, slopes_{weights_};
};

// Calls `work(head, slice)` for each head of each sample. `slice(tensor, part)` finds that head in
// the tensor's queries (0), keys (1) or values (2).
void for_each_head(const at::Tensor& packed, int64_t heads, const auto& work) {
  const int64_t width = packed.size(2) / 3;
  at::parallel_for(0, packed.size(0) * heads, 1, [&](int64_t begin, int64_t end) {
    Head head(packed.size(1), width / heads);
    for (int64_t index = begin; index < end; ++index) {
      work(head, [&](const at::Tensor& tensor, int64_t part) {
        const int64_t offset = index / heads * tensor.size(1) * tensor.size(2) + part * width +
                               index % heads * (width / heads);
        return HeadSlice{FlatValues(tensor).from(offset), static_cast<size_t>(tensor.size(2))};
      });
    }
  });
}

std::array<HeadSlice, 3> three_parts(const auto& slice, const at::Tensor& packed) {
  return {slice(packed, 0), slice(packed, 1), slice(packed, 2)};
}

struct FusedAttention : torch::autograd::Function<FusedAttention> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& packed,
                            int64_t heads) {
    context->save_for_backward({packed});
    context->saved_data["heads"] = heads;
    at::Tensor output = packed.new_empty({packed.size(0), packed.size(1), packed.size(2) / 3});
    for_each_head(packed, heads, [&](Head& head, const auto& slice) {
      head.forward(three_parts(slice, packed), slice(output, 0));
    });
    return output;
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    if (c10::GradMode::is_enabled())
      throw Error("Gpt's attention has no second derivative on a CPU. Leave create_graph off.");
    const at::Tensor packed = context->get_saved_variables().front();
    const at::Tensor upstream = upstreams.front().contiguous();
    const at::Tensor gradient = at::empty_like(packed);
    for_each_head(packed, context->saved_data["heads"].toInt(), [&](Head& head, const auto& slice) {
      head.backward(three_parts(slice, packed), slice(upstream, 0), three_parts(slice, gradient));
    });
    return {gradient, at::Tensor()};
  }
};

}  // namespace

at::Tensor causal_attention(const at::Tensor& packed, int64_t heads, double dropout) {
  if (dropout == 0 && packed.size(1) <= kLongestFusedContext &&
      vector_code() != VectorCode::portable && is_flat(packed) && packed.is_contiguous())
    return FusedAttention::apply(packed, heads);
  const auto parts = packed.unflatten(2, {3 * heads, -1}).transpose(1, 2).chunk(3, 1);
  return at::scaled_dot_product_attention(parts[0], parts[1], parts[2], std::nullopt, dropout,
                                          /*is_causal=*/true)
      .transpose(1, 2)
      .flatten(2);
}

}  // namespace fulmen::detail
