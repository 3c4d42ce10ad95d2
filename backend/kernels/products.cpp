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

// A row times a matrix of contiguous columns, as in generation. Only memory limits that, and each
// thread reads several columns at once to keep it busy.
template <class Value>
void add_row_product(const Matrix& left, const Matrix& right, float* sums) {
  constexpr int64_t kTogether = 4;
  const auto wide = [](Value value) {
    if constexpr (std::is_same_v<Value, float>)
      return value;
    else
      return std::bit_cast<float>(uint32_t{value} << 16U);
  };
  const auto* x = static_cast<const Value*>(left.values.data);
  const int64_t last = right.columns - 1;
  at::parallel_for(
      0, last / kTogether + 1, 8192 / left.columns + 1, [&](int64_t begin, int64_t end) {
        vectorized([=] {
          for (int64_t first = begin * kTogether; first < end * kTogether; first += kTogether) {
            std::array<const Value*, kTogether> w{};
            for (int64_t i = 0; i < kTogether; ++i)
              w[i] = static_cast<const Value*>(right.values.data) +
                     std::min(first + i, last) * right.stride;
            float a = 0, b = 0, c = 0, d = 0;
#pragma omp simd reduction(+ : a, b, c, d)
            for (int64_t i = 0; i < left.columns; ++i) {
              a += wide(x[i]) * wide(w[0][i]);
              b += wide(x[i]) * wide(w[1][i]);
              c += wide(x[i]) * wide(w[2][i]);
              d += wide(x[i]) * wide(w[3][i]);
            }
            const std::array found{a, b, c, d};
            for (int64_t i = 0; i < kTogether && first + i <= last; ++i)
              sums[first + i] += found[i];
          }
        });
      });
}

void accumulate_product(const Matrix& left, const Matrix& right, float* sums, bool is_first) {
  if (left.rows > 1 || left.is_transposed || !right.is_transposed)
    return gemm(left, right, sums, is_first ? 0 : 1);
  if (is_first) std::fill_n(sums, right.columns, 0);
  if (left.values.is_narrow()) return add_row_product<uint16_t>(left, right, sums);
  add_row_product<float>(left, right, sums);
}

// Scales the rows of sums, adds the bias unless that is null, and rounds them into `result`.
void finish_rows(float* sums, int64_t rows, int64_t columns, const float* bias, float scale,
                 FlatValues result) {
  at::parallel_for(0, rows, 16384 / columns + 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      float* row = sums + index * columns;
      if (bias != nullptr || scale != 1) {
        vectorized([=] {
          for (int64_t i = 0; i < columns; ++i)
            row[i] = row[i] * scale + (bias != nullptr ? bias[i] : 0);
        });
      }
      if (result.is_narrow()) round_values(row, result.from(index * columns), columns);
    }
  });
}

}  // namespace

at::Tensor sum_of_products(at::ScalarType type, const std::vector<Product>& products,
                           const at::Tensor& bias, float scale) {
  // So many sums stay in the last cache until they are rounded. Fewer rows multiply slowly.
  constexpr int64_t kMostSums = 1 << 21;
  constexpr int64_t kFewestRows = 512;
  const int64_t rows = products.front().left.size(0);
  const int64_t columns = products.front().right.size(1);
  at::Tensor result = at::detail::empty_cpu({rows, columns}, type);
  const bool rounds = type != at::kFloat;
  const int64_t parts = rounds ? (rows - 1) / std::max(kMostSums / columns, kFewestRows) + 1 : 1;
  const int64_t most = (rows - 1) / parts + 1;
  const at::Tensor sums =
      rounds ? at::Tensor(at::detail::empty_cpu({most, columns}, at::kFloat)) : result;
  const at::Tensor added = bias.defined() ? converted(bias, at::kFloat).contiguous() : bias;
  std::vector<std::pair<Factor, Factor>> factors;
  factors.reserve(products.size());
  for (const auto& [left, right] : products) factors.emplace_back(left, right);
  for (int64_t first = 0; first < rows; first += most) {
    const int64_t count = std::min(most, rows - first);
    for (bool is_first = true; const auto& [left, right] : factors) {
      Matrix part = left[0];
      part.values = part.values.from(first * (part.is_transposed ? 1 : part.stride));
      part.rows = count;
      accumulate_product(part, right[0], sums.data_ptr<float>(), std::exchange(is_first, false));
    }
    if (rounds || added.defined() || scale != 1) {
      finish_rows(sums.data_ptr<float>(), count, columns,
                  added.defined() ? added.const_data_ptr<float>() : nullptr, scale,
                  FlatValues(result).from(first * columns));
    }
  }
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
