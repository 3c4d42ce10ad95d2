#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/gemm.h>
#include <fulmen/backend/kernels/products.h>
#include <fulmen/backend/kernels/vector_code.h>

#include <atomic>

namespace fulmen::detail {
namespace {

// Below this many multiplications, a product takes microseconds in any library.
constexpr double kSmallestProduct = 1 << 20;
// Below this many, the threads of a batched product do better with whole matrices each.
constexpr double kSmallestSharedProduct = 1 << 24;

// A factor as BLAS takes it. Only one whose rows and columns are both scattered is copied.
class Factor {
 public:
  explicit Factor(const at::Tensor& tensor) : tensor_(tensor) {
    const auto runs_along = [&](int64_t inner, int64_t outer) {
      return tensor.stride(inner) == 1 && tensor.stride(outer) >= tensor.size(inner);
    };
    const bool is_transposed = !runs_along(-1, -2) && runs_along(-2, -1);
    const bool is_usable = is_transposed || runs_along(-1, -2);
    if (!is_usable) tensor_ = tensor.contiguous();
    first_ = {FlatValues::to_read(tensor_), tensor.size(-2), tensor.size(-1),
              is_usable ? tensor.stride(is_transposed ? -1 : -2) : tensor.size(-1), is_transposed};
  }

  Matrix operator[](int64_t index) const {
    Matrix matrix = first_;
    matrix.values = first_.values.from(index * tensor_.stride(0));
    return matrix;
  }

 private:
  at::Tensor tensor_;
  Matrix first_{};
};

double multiplications(const at::Tensor& left, const at::Tensor& right) {
  return static_cast<double>(left.numel()) * static_cast<double>(right.size(-1));
}

// oneDNN's kernel for a linear layer, which packs the weight and adds the bias on its way. With
// AVX-512 it is up to a quarter faster than `gemm`. Undefined for other products.
at::Tensor packed_linear(const at::Tensor& input, const at::Tensor& right, const at::Tensor& bias) {
  // It compiles code for each new shape, and holds a copy of the weight.
  constexpr double kSmallestPacked = 1 << 27;
  constexpr int64_t kLargestWeight = 1 << 24;
  static const auto kLinear =
      c10::Dispatcher::singleton().findOp({"mkldnn::_linear_pointwise", ""});
  if (!kLinear || vector_code() != VectorCode::avx512 || !at::globalContext().userEnabledMkldnn() ||
      multiplications(input, right) < kSmallestPacked || right.numel() > kLargestWeight ||
      input.dim() != 2 || !input.is_contiguous() || !right.t().is_contiguous() ||
      (bias.defined() && !(bias.sizes().equals({right.size(1)}) && bias.is_contiguous())))
    return {};
  torch::jit::Stack stack{input,
                          right.t(),
                          bias.defined() ? c10::IValue(bias) : c10::IValue(),
                          "none",
                          c10::List<std::optional<at::Scalar>>(),
                          ""};
  kLinear->callBoxed(stack);
  return stack.front().toTensor();
}

at::Tensor product(int64_t dims, const at::Tensor& left, const at::Tensor& right,
                   const at::Tensor& bias = {}, const at::Scalar& beta = 1,
                   const at::Scalar& alpha = 1) {
  // A product with a few vectors is limited by memory, where LibTorch does as well.
  constexpr int64_t kShortestSide = 8;
  if (!is_plain_float32(left) || !is_plain_float32(right) || left.dim() != dims ||
      right.dim() != dims || multiplications(left, right) < kSmallestProduct ||
      std::min({left.size(-2), left.size(-1), right.size(-1)}) < kShortestSide ||
      left.size(-1) != right.size(-2) || (dims == 3 && left.size(0) != right.size(0)) ||
      !beta.equal(1) || !alpha.equal(1))
    return {};
  at::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  if (bias.defined() && (!is_plain_float32(bias) || !at::is_expandable_to(bias.sizes(), sizes)))
    return {};
  at::Tensor result = packed_linear(left, right, bias);
  if (result.defined() || !has_fast_gemm()) return result;
  result = at::detail::empty_cpu(sizes, at::kFloat);
  if (bias.defined()) result.copy_(bias);
  multiply_into(result, left, right, bias.defined() ? 1 : 0);
  return result;
}

// A row times a matrix of contiguous columns, as in generation. Only memory limits that.
template <class Value>
void add_row_product(const Matrix& left, const Matrix& right, float* sums) {
  constexpr int64_t kLanes = 64;
  // The CPU's own prefetching starts anew at each page.
  constexpr int64_t kBytesAhead = 4096;
  const auto wide = [](Value value) {
    if constexpr (std::is_same_v<Value, float>) {
      return value;
    } else {
      return std::bit_cast<float>(uint32_t{value} << 16U);
    }
  };
  vectorized([=, x = static_cast<const Value*>(left.values.data), size = left.columns] {
    for (int64_t column = 0; column < right.columns; ++column) {
      const Value* w = static_cast<const Value*>(right.values.data) + column * right.stride;
      std::array<float, kLanes> lanes{};
      int64_t done = 0;
      for (; done + kLanes <= size; done += kLanes) {
        for (size_t byte = 0; byte < kLanes * sizeof(Value); byte += 64)
          __builtin_prefetch(reinterpret_cast<const char*>(w + done) + byte + kBytesAhead);
#pragma omp simd
        for (int64_t i = 0; i < kLanes; ++i) lanes[i] += wide(x[done + i]) * wide(w[done + i]);
      }
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i < kLanes; ++i) sum += lanes[i];
      for (; done < size; ++done) sum += wide(x[done]) * wide(w[done]);
      sums[column] += sum;
    }
  });
}

void accumulate_product(const Matrix& left, const Matrix& right, float* sums, bool is_first) {
  if (left.rows > 1 || left.is_transposed || !right.is_transposed)
    return gemm(left, right, sums, is_first ? 0 : 1);
  if (is_first) std::fill_n(sums, right.columns, 0);
  if (left.values.is_narrow()) return add_row_product<uint16_t>(left, right, sums);
  add_row_product<float>(left, right, sums);
}

Matrix rows_of(Matrix matrix, int64_t first, int64_t count) {
  matrix.values = matrix.values.from(first * (matrix.is_transposed ? 1 : matrix.stride));
  matrix.rows = std::min(count, matrix.rows - first);
  return matrix;
}

// `whole` cut into parts of at most `most`, as even as a multiple of 16 allows.
int64_t even_part(int64_t whole, int64_t most) {
  const int64_t parts = (whole - 1) / most + 1;
  return std::min(whole, ((whole - 1) / parts / 16 + 1) * 16);
}

// The result is worked out tile by tile, so that the sums are rounded while they are in the cache.
struct TiledSum {
  void compute(int64_t top, int64_t left, int64_t height, int64_t width) const {
    height = std::min(height, rows - top);
    width = std::min(width, columns - left);
    const bool is_direct = !result.is_narrow() && width == columns;
    thread_local std::vector<float> spare;
    if (!is_direct && std::ssize(spare) < height * width) spare.resize(height * width);
    float* sums = is_direct ? static_cast<float*>(result.from(top * columns).data) : spare.data();
    for (bool is_first = true; const auto& [a, b] : factors) {
      accumulate_product(rows_of(a[0], top, height), rows_of(b[0].t(), left, width).t(), sums,
                         std::exchange(is_first, false));
    }
    for (int64_t index = 0; index < height; ++index) {
      float* row = sums + index * width;
      if (scale != 1) std::for_each_n(row, width, [&](float& value) { value *= scale; });
      if (bias != nullptr) {
        vectorized([=, added = bias + left] {
#pragma omp simd
          for (int64_t i = 0; i < width; ++i) row[i] += added[i];
        });
      }
      const FlatValues target = result.from((top + index) * columns + left);
      if (target.is_narrow()) {
        round_activations(row, target, width);
      } else if (!is_direct) {
        std::copy_n(row, width, static_cast<float*>(target.data));
      }
    }
  }

  std::vector<std::pair<Factor, Factor>> factors;
  const float* bias;
  float scale;
  FlatValues result;
  int64_t rows, columns;
};

}  // namespace

at::Tensor sum_of_products(at::ScalarType type, const std::vector<Product>& products,
                           const at::Tensor& bias, float scale) {
  constexpr int64_t kMostRows = 640;
  constexpr int64_t kMostColumns = 384;
  constexpr int64_t kFewestRows = 128;
  const int64_t rows = products.front().left.size(0);
  const int64_t columns = products.front().right.size(1);
  at::Tensor result = at::detail::empty_cpu({rows, columns}, type);
  const at::Tensor added = bias.defined() ? converted(bias, at::kFloat).contiguous() : bias;
  TiledSum sum{{},    added.defined() ? added.const_data_ptr<float>() : nullptr,
               scale, FlatValues(result),
               rows,  columns};
  double work = 0;
  for (const auto& [left, right] : products) {
    sum.factors.emplace_back(left, right);
    work += multiplications(left, right);
  }
  // The threads share out the rows as far as those go, and then the columns.
  const int64_t threads = work >= 1 << 16 ? at::get_num_threads() : 1;
  const int64_t down = std::clamp<int64_t>(rows / kFewestRows, 1, threads);
  const int64_t across = (threads - 1) / down + 1;
  const int64_t height = even_part((rows - 1) / down + 1, kMostRows);
  const int64_t width =
      even_part((columns - 1) / across + 1, type == at::kFloat ? columns : kMostColumns);
  const int64_t in_a_row = (columns - 1) / width + 1;
  const int64_t tiles = ((rows - 1) / height + 1) * in_a_row;
  std::atomic<int64_t> next = 0;
  at::parallel_for(0, tiles, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t tile = next++; tile < tiles; tile = next++)
      sum.compute(tile / in_a_row * height, tile % in_a_row * width, height, width);
  });
  return result;
}

at::Tensor column_sums(const at::Tensor& matrix) {
  const int64_t columns = matrix.size(1);
  at::Tensor result = at::detail::empty_cpu({columns}, at::kFloat);
  const FlatValues values = FlatValues::to_read(matrix);
  at::parallel_for(0, columns, 128,
                   [&, all = result.data_ptr<float>()](int64_t begin, int64_t end) {
                     std::fill(all + begin, all + end, 0);
                     for (int64_t row = 0; row < matrix.size(0); ++row) {
                       for (int64_t first = begin; first < end; first += Float32Block::kSize) {
                         const int64_t count = std::min<int64_t>(Float32Block::kSize, end - first);
                         Float32Block block(values.from(row * columns + first), count);
                         vectorized([=, sums = all + first, own = block.data()] {
#pragma omp simd
                           for (int64_t i = 0; i < count; ++i) sums[i] += own[i];
                         });
                       }
                     }
                   });
  return result;
}

void multiply_into(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right,
                   float beta) {
  const Factor lefts(left);
  const Factor rights(right);
  const int64_t count = left.dim() == 3 ? left.size(0) : 1;
  const auto multiply = [&, results = result.data_ptr<float>()](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      gemm(lefts[index], rights[index], results + index * result.stride(0), beta);
  };
  const bool shares_each =
      count < 4 * int64_t{at::get_num_threads()} &&
      multiplications(left, right) >= kSmallestSharedProduct * static_cast<double>(count);
  if (shares_each) {
    multiply(0, count);
  } else {
    at::parallel_for(0, count, 1, multiply);
  }
}

at::Tensor fast_mm(const at::Tensor& left, const at::Tensor& right) {
  return product(2, left, right);
}

at::Tensor fast_bmm(const at::Tensor& left, const at::Tensor& right) {
  return product(3, left, right);
}

at::Tensor fast_addmm(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                      const at::Scalar& beta, const at::Scalar& alpha) {
  return product(2, left, right, bias, beta, alpha);
}

at::Tensor fast_baddbmm(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right,
                        const at::Scalar& beta, const at::Scalar& alpha) {
  return product(3, left, right, bias, beta, alpha);
}

}  // namespace fulmen::detail
