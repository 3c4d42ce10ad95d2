#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/kernels/activations.h>
#include <fulmen/backend/kernels/attention.h>
#include <fulmen/backend/kernels/convolution.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/backend/kernels/products.h>
#include <fulmen/backend/kernels/rms_norm.h>
#include <fulmen/backend/kernels/tied_embedding.h>
#include <fulmen/backend/kernels/widening.h>

namespace fulmen::detail {
namespace {

// Leaves the stack as it was, unless the kernel gives a result.
template <class Result, class... Operands>
bool call_with_stack(Result (*kernel)(Operands...), torch::jit::Stack& stack) {
  const auto operands = torch::jit::last(stack, sizeof...(Operands));
  Result result = [&]<size_t... place>(std::index_sequence<place...>) {
    return kernel(operands[place].template to<std::decay_t<Operands>>()...);
  }(std::index_sequence_for<Operands...>());
  const at::TensorList results(result);
  if (std::ranges::none_of(results, &at::Tensor::defined)) return false;
  ++fast_kernel_calls();
  torch::jit::drop(stack, sizeof...(Operands));
  stack.insert(stack.end(), results.begin(), results.end());
  return true;
}

struct BackendKernel {
  c10::OperatorHandle op;
  bool (*call)(torch::jit::Stack&);
};

template <auto kernel>
BackendKernel in_place_of(const char* name) {
  return {c10::Dispatcher::singleton().findSchemaOrThrow(name, ""),
          [](torch::jit::Stack& stack) { return call_with_stack(kernel, stack); }};
}

// These run below autograd, which differentiates them with LibTorch's formulas.
const std::vector<BackendKernel>& backend_kernels() {
  static const std::vector<BackendKernel> kKernels = {
      in_place_of<fast_mm>("aten::mm"),
      in_place_of<fast_addmm>("aten::addmm"),
      in_place_of<fast_bmm>("aten::bmm"),
      in_place_of<fast_baddbmm>("aten::baddbmm"),
      in_place_of<fast_gelu>("aten::gelu"),
      in_place_of<fast_gelu_backward>("aten::gelu_backward"),
      in_place_of<fast_silu>("aten::silu"),
      in_place_of<fast_silu_backward>("aten::silu_backward"),
      in_place_of<fast_convolution>("aten::convolution"),
      in_place_of<fast_convolution_backward>("aten::convolution_backward")};
  return kKernels;
}

void select_backend(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  call_backend(op, keys, *stack);
}

// LibTorch builds such an operator from others. Its fast kernel runs in place of autograd.
template <auto kernel>
void in_place_of_composite(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                           torch::jit::Stack* stack) {
  if (uses_fast_kernels() && call_with_stack(kernel, *stack)) return;
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

}  // namespace

void install_fast_kernels() {
  using enum c10::DispatchKey;
  // An operator has one kernel for a key. That of a product widens, and ends in `call_backend` too.
  install_widening();
  static const std::array kKernels = {
      Registration(BackendSelect, {"gelu", "gelu_backward", "silu", "silu_backward"},
                   select_backend),
      Registration(AutogradCPU, {"scaled_dot_product_attention"},
                   in_place_of_composite<fast_attention>),
      Registration(AutogradCPU, {"rms_norm"}, in_place_of_composite<fast_rms_norm>),
      Registration(AutogradCPU, {"embedding_backward"},
                   in_place_of_composite<fast_embedding_backward>)};
}

int64_t& fast_kernel_calls() {
  thread_local int64_t calls = 0;
  return calls;
}

bool& uses_fast_kernels() {
  thread_local bool are_on = false;
  return are_on;
}

void call_backend(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack& stack) {
  if (uses_fast_kernels()) {
    const auto kernel = std::ranges::find(backend_kernels(), op, &BackendKernel::op);
    if (kernel != backend_kernels().end() && kernel->call(stack)) return;
  }
  constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                       c10::DispatchKey::BackendSelect);
  op.redispatchBoxed(keys & kBelow, &stack);
}

}  // namespace fulmen::detail
