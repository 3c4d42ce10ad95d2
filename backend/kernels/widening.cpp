#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/backend/kernels/widening.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fulmen::detail {
namespace {

// A CPU backward pass runs on the thread that asks for it, so it sees this too.
thread_local int open_scopes = 0;

// A fused kernel is widened on every CPU. Attention's backward pass is slower in bfloat16 even
// where the instructions exist, and oneDNN's LSTM throws where they do not.
enum class Family : uint8_t { product, fused };

// The 16-bit type to widen from, if this call is to be widened.
std::optional<at::ScalarType> slow_type(Family family, c10::ArrayRef<c10::IValue> arguments) {
  const at::Tensor& first = arguments.front().toTensor();
  if (!first.defined()) return std::nullopt;
  const at::ScalarType type = first.scalar_type();
  if (type != at::kHalf && type != at::kBFloat16) return std::nullopt;
  if (family == Family::product && has_native_products(type)) return std::nullopt;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor& tensor = argument.toTensor();
    if (!tensor.is_cpu() || tensor.layout() != at::kStrided || tensor.is_nested()) return {};
    // A product of mixed types is an error, which widening must not hide.
    if (family == Family::product && tensor.scalar_type() != type) return std::nullopt;
  }
  return type;
}

void convert(c10::IValue& value, at::ScalarType from, at::ScalarType to) {
  if (value.isTensor() && value.toTensor().defined() && value.toTensor().scalar_type() == from) {
    value = converted(value.toTensor(), to);
  }
}

// BackendSelect lies below autograd, which therefore records and saves 16-bit tensors as usual.
template <Family family, size_t rounded_results>
void widen(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const size_t count = op.schema().arguments().size();
  const size_t first = stack->size() - count;
  const auto type =
      open_scopes > 0 ? slow_type(family, torch::jit::last(*stack, count)) : std::nullopt;
  if (type) {
    for (size_t i = first; i < stack->size(); ++i) convert((*stack)[i], *type, at::kFloat);
  }
  call_backend(op, keys, *stack);
  if (type) {
    for (size_t i = 0; i < rounded_results; ++i) convert((*stack)[first + i], at::kFloat, *type);
  }
}

template <Family family, size_t rounded_results>
Registration widening_of(const std::vector<std::string>& operators) {
  return {c10::DispatchKey::BackendSelect, operators, widen<family, rounded_results>};
}

}  // namespace

// AVX-512's own float16 arithmetic does not count, since it has no sums in float32.
bool has_native_products([[maybe_unused]] at::ScalarType type) {
#if defined(__x86_64__)
  // In EAX of CPUID's leaf 7.1, bit 5 is AVX512-BF16 and bit 21 is AMX-FP16.
  static const unsigned kFeatures = [] {
    std::array<unsigned, 4> words{};
    __get_cpuid_count(7, 1, words.data(), &words[1], &words[2], &words[3]);
    return vector_code() == VectorCode::avx512 && at::hasMKLDNN() ? words[0] : 0;
  }();
  return (kFeatures >> (type == at::kHalf ? 21U : 5U) & 1U) != 0 &&
         at::globalContext().userEnabledMkldnn();
#else
  return false;
#endif
}

void install_widening() {
  static const std::array kKernels = {
      widening_of<Family::product, 1>(
          {"mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "convolution"}),
      widening_of<Family::product, 3>({"convolution_backward"}),
      // The second result, the log-sum-exp, is float32 in any case.
      widening_of<Family::fused, 1>({"_scaled_dot_product_flash_attention_for_cpu"}),
      widening_of<Family::fused, 3>({"_scaled_dot_product_flash_attention_for_cpu_backward"}),
      // The fourth result is a workspace, which only the backward pass reads.
      widening_of<Family::fused, 3>({"mkldnn_rnn_layer"}),
      widening_of<Family::fused, 7>({"mkldnn_rnn_layer_backward"})};
}

WideningScope::WideningScope() { ++open_scopes; }
WideningScope::~WideningScope() { --open_scopes; }

}  // namespace fulmen::detail
