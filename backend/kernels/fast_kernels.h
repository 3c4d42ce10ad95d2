#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

// The kernels of this folder stand in for LibTorch's operators on a CPU. Each returns an undefined
// tensor for operands that do not suit it. LibTorch then computes the result, or reports the error.
namespace fulmen::detail {

/// Registers them. They do nothing until a thread turns them on.
void install_fast_kernels();

/// Whether they are on in this thread. A CPU's backward pass runs on the thread that asks for it.
bool& uses_fast_kernels();
/// How many operations they have taken from LibTorch in this thread.
int64_t& fast_kernel_calls();

/// Goes on from the BackendSelect key to the operator's fast kernel, or else to LibTorch's.
void call_backend(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack& stack);

}  // namespace fulmen::detail
