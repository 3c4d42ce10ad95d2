#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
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

}  // namespace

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
