#pragma once

#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/mm.h>
#include <c10/util/FunctionRef.h>
#include <fulmen/backend/dispatch.h>
#include <torch/library.h>

namespace fulmen::detail {

/// A product that may be a linear layer, however the model has spelled it.
struct LinearCall {
  const at::Tensor& input;
  /// A matrix, as the model has passed it.
  const at::Tensor& matrix;
  /// Whether that is [in, out].
  bool is_transposed;
  at::Tensor bias;
  /// The result as LibTorch computes it.
  c10::function_ref<at::Tensor()> usual;

  /// [out, in].
  at::Tensor weight() const { return is_transposed ? matrix.t() : matrix; }
};

/// Set while LoRA is active. It says whether the layer with this weight has an adapter.
inline thread_local bool (*has_adapter)(const at::Tensor& weight) = nullptr;

/// Whether LoRA or fp8 may compute the layer with this weight, which must then not be fused.
inline bool is_intercepted(const at::Tensor& weight) {
  return c10::impl::tls_is_dispatch_key_included(kFloat8Key) ||
         (has_adapter != nullptr && has_adapter(weight));
}

/// Sends those products to `layer`, on threads that have `key` in a DispatchKeyScope.
template <c10::DispatchKey key, at::Tensor (*layer)(const LinearCall&)>
class LinearKernels {
 public:
  LinearKernels() {
    kernels_->impl("linear", &linear);
    kernels_->impl("addmm", &addmm);
    kernels_->impl("matmul", &product<at::matmul>);
    kernels_->impl("mm", &product<at::mm>);
  }

 private:
  // Anything else goes on to LibTorch, which also reports shapes that do not fit.
  static at::Tensor run(const LinearCall& call, bool is_unscaled = true) {
    const c10::impl::ExcludeDispatchKeyGuard only_once(key);
    const at::Tensor& input = call.input;
    const bool is_layer = is_unscaled && call.matrix.dim() == 2 && input.dim() > 0 &&
                          input.layout() == at::kStrided && !input.is_nested() &&
                          input.is_floating_point() &&
                          input.size(-1) == call.matrix.size(call.is_transposed ? 0 : 1);
    return is_layer ? layer(call) : call.usual();
  }

  static at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                           const std::optional<at::Tensor>& bias) {
    return run({input, weight, false, bias.value_or(at::Tensor()),
                [&] { return at::linear(input, weight, bias); }});
  }

  static at::Tensor addmm(const at::Tensor& bias, const at::Tensor& input, const at::Tensor& right,
                          const at::Scalar& beta, const at::Scalar& alpha) {
    return run(
        {input, right, true, bias, [&] { return at::addmm(bias, input, right, beta, alpha); }},
        beta.equal(1) && alpha.equal(1));
  }

  template <at::Tensor (*usual)(const at::Tensor&, const at::Tensor&)>
  static at::Tensor product(const at::Tensor& input, const at::Tensor& right) {
    return run({input, right, true, {}, [&] { return usual(input, right); }});
  }

  std::shared_ptr<torch::Library> kernels_ = make_library(key);
};

}  // namespace fulmen::detail
