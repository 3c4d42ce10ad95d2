#pragma once

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/backend/kernels/gemm.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/plugins/native_amp.h>
#include <torch/csrc/autograd/autograd.h>

#include "support/training.h"

namespace fulmen::test {

using Tensors = std::vector<at::Tensor>;
using Computation = std::function<at::Tensor(const Tensors&)>;

/// Calls `compute` in the forward scope of a plain loop, which does not autocast unless asked to.
template <class Compute>
auto in_a_step(const Compute& compute, bool fast_kernels = true,
               const AmpOptions& options = {.enabled = false}) {
  Probe probe;
  SGD optimizer(probe.parameters(), SGDOptions{.lr = 1});
  NativeAmp amp(probe, optimizer, options);
  amp.set_fast_kernels(fast_kernels);
  return amp.forward(compute);
}

inline double relative_error(const at::Tensor& found, const at::Tensor& wanted) {
  const at::Tensor exact = wanted.to(at::kDouble);
  return ((found.to(at::kDouble) - exact).norm() / (exact.norm() + 1e-4)).item<double>();
}

/// The result, and each input's gradient. With an order of 2, the gradients of those instead.
inline Tensors derivatives_of(const Computation& compute, Tensors inputs, int order = 1) {
  for (at::Tensor& input : inputs) input = input.detach().requires_grad_();
  Tensors found = {compute(inputs)};
  Tensors latest = found;
  for (int taken = 1; taken <= order; ++taken) {
    at::Tensor sum = at::zeros({}, at::kDouble);
    // Eighths, which every type holds exactly.
    for (const at::Tensor& tensor : latest) {
      const at::Tensor factors = at::arange(tensor.numel()).mul(7).remainder(17).sub(8).div(8);
      sum = sum + (tensor.to(at::kDouble) * factors.view(tensor.sizes()).to(tensor.device())).sum();
    }
    latest = torch::autograd::grad({sum}, inputs, {}, {}, /*create_graph=*/taken < order,
                                   /*allow_unused=*/true);
    for (size_t i = 0; i < latest.size(); ++i) {
      if (!latest[i].defined()) latest[i] = at::zeros_like(inputs[i]);
    }
  }
  found.insert(found.end(), latest.begin(), latest.end());
  return found;
}

/// Compares `compute` in a step with `plain` in float64, where LibTorch does all the work.
inline void expect_as_in_libtorch(const Computation& compute, const Tensors& inputs,
                                  double tolerance = 2e-6, int order = 1,
                                  const Computation& plain = nullptr) {
  Tensors wide;
  for (const at::Tensor& input : inputs) wide.push_back(input.to(at::kDouble));
  const Tensors wanted = derivatives_of(plain ? plain : compute, wide, order);
  const Tensors found = in_a_step([&] { return derivatives_of(compute, inputs, order); });
  for (size_t i = 0; i < wanted.size(); ++i) {
    ASSERT_EQ(found[i].sizes(), wanted[i].sizes()) << "result " << i;
    EXPECT_LE(relative_error(found[i], wanted[i]), tolerance)
        << "result " << i << " for " << inputs[0].dtype() << inputs[0].sizes() << " with strides "
        << inputs[0].strides();
  }
}

/// For the kernels that are built on `gemm`. Where it is slow, they leave everything to LibTorch,
/// and a test would compare LibTorch with itself.
class OnFastGemm : public testing::Test {
 protected:
  void SetUp() override {
#ifdef FULMEN_EXPECT_ONEDNN
    if (detail::vector_code() != detail::VectorCode::portable) {
      ASSERT_TRUE(detail::has_fast_gemm()) << "oneDNN is missing";
    }
#endif
    if (!detail::has_fast_gemm()) GTEST_SKIP() << "they need oneDNN and AVX2";
  }

  /// As `expect_as_in_libtorch`, with or without the help of a fast kernel.
  static void expect_fast(bool is_fast, const Computation& compute, const Tensors& inputs,
                          int order = 1) {
    const int64_t before = detail::fast_kernel_calls();
    in_a_step([&] { return compute(inputs); });
    const int64_t forward = detail::fast_kernel_calls() - before;
    EXPECT_EQ(forward > 0, is_fast) << inputs[0].sizes() << " with strides " << inputs[0].strides();
    expect_as_in_libtorch(compute, inputs, 2e-6, order);
    if (is_fast) {
      EXPECT_GT(detail::fast_kernel_calls() - before, 2 * forward) << "in the backward pass";
    }
  }
};

/// Calls `see` with each operator that this thread calls in `work`, and with its results.
inline void watch_operators(const std::function<void()>& work,
                            std::function<void(const at::RecordFunction&)> see) {
  static thread_local std::function<void(const at::RecordFunction&)> watcher;
  watcher = std::move(see);
  const auto after = [](const at::RecordFunction& call, at::ObserverContext*) { watcher(call); };
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(nullptr, after).needsOutputs(true));
  const auto stop = c10::make_scope_exit([&] { at::removeCallback(handle); });
  work();
}

/// The number of values in the largest storage that an operator returns in `work`.
inline size_t largest_tensor_in(const std::function<void()>& work) {
  size_t largest = 0;
  watch_operators(work, [&](const at::RecordFunction& call) {
    for (const c10::IValue& result : call.outputs()) {
      if (!result.isTensor() || !result.toTensor().has_storage()) continue;
      const at::Tensor& tensor = result.toTensor();
      largest = std::max(largest, tensor.storage().nbytes() / tensor.itemsize());
    }
  });
  return largest;
}

}  // namespace fulmen::test
