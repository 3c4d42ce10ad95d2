#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace torch {
class Library;
}

// How fulmen's kernels get into LibTorch's dispatcher.
namespace fulmen::detail {

// LibTorch has no spare keys above autograd. These belong to its tests, or to parts that it does
// not ship, so nothing else is registered under them. They are in the order in which an operation
// meets them.
constexpr c10::DispatchKey kSyncBatchNormKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr c10::DispatchKey kLoraKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;
constexpr c10::DispatchKey kInterceptionKey = c10::DispatchKey::DeferredInit;
constexpr c10::DispatchKey kFloat8Key = c10::DispatchKey::AutocastPrivateUse1;
constexpr c10::DispatchKey kCudaRulesKey = c10::DispatchKey::AutocastHPU;

constexpr std::array kBorrowedKeys = {kSyncBatchNormKey, kLoraKey, kInterceptionKey, kFloat8Key,
                                      kCudaRulesKey};

/// While it lives, `kernel` serves these operators of ATen under `key`, in the whole process. Make
/// it a static variable where it is first needed, and before a loader's thread may be running:
/// LibTorch does not lock its tables against a call.
class Registration {
 public:
  using Kernel = void(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack*);
  Registration(c10::DispatchKey key, const std::vector<std::string>& operators, Kernel* kernel);

 private:
  std::shared_ptr<torch::Library> library_;
};

/// For kernels with typed arguments.
std::shared_ptr<torch::Library> make_library(c10::DispatchKey key);

/// Sends this thread's operations through the kernels of `key` while it lives.
class DispatchKeyScope {
 public:
  explicit DispatchKeyScope(c10::DispatchKey key)
      : key_(key),
        was_included_(c10::impl::tls_is_dispatch_key_included(key)),
        was_excluded_(c10::impl::tls_is_dispatch_key_excluded(key)) {
    c10::impl::tls_set_dispatch_key_included(key, true);
    c10::impl::tls_set_dispatch_key_excluded(key, false);
  }
  DispatchKeyScope(const DispatchKeyScope&) = delete;
  DispatchKeyScope& operator=(const DispatchKeyScope&) = delete;
  ~DispatchKeyScope() {
    c10::impl::tls_set_dispatch_key_included(key_, was_included_);
    c10::impl::tls_set_dispatch_key_excluded(key_, was_excluded_);
  }

 private:
  c10::DispatchKey key_;
  bool was_included_;
  bool was_excluded_;
};

/// Replaces each floating-point tensor among the last `count` values, in lists too, by
/// `change(tensor)`.
void change_tensors(torch::jit::Stack& stack, size_t count, const auto& change) {
  const auto changed = [&](const at::Tensor& tensor) {
    return tensor.defined() && tensor.is_floating_point() ? change(tensor) : tensor;
  };
  for (auto value = stack.end() - static_cast<ptrdiff_t>(count); value != stack.end(); ++value) {
    if (value->isTensor()) {
      *value = changed(value->toTensor());
    } else if (value->isTensorList()) {
      std::vector<at::Tensor> tensors = value->toTensorVector();
      std::ranges::transform(tensors, tensors.begin(), changed);
      *value = tensors;
    }
  }
}

void change_operands(const c10::OperatorHandle& op, torch::jit::Stack& stack, const auto& change) {
  change_tensors(stack, op.schema().arguments().size(), change);
}

}  // namespace fulmen::detail
