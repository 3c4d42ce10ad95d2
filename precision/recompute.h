#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>
#include <fulmen/backend/forward_scope.h>
#include <torch/nn/module.h>

#include <functional>
#include <unordered_map>

namespace fulmen {
namespace detail {

/// Opens the scope of the forward pass that is running on this thread once more, if there is one.
std::function<ForwardScope()>& forward_scope_opener();

/// The modules that are to be recomputed in this thread's forward pass, and whether each has been.
using RecomputedModules = std::unordered_map<const torch::nn::Module*, bool>;
RecomputedModules*& recomputed_modules();
/// Whether it is one of them. The caller must then recompute it.
bool claim_recomputation(const torch::nn::Module& module);

/// Calls `first`, and keeps nothing that autograd saves meanwhile. The backward pass gets those
/// tensors from `again`, which must do the same from the same `inputs`. It sees the `buffers` as
/// `first` saw them, and its changes to them are dropped.
void run_and_recompute(c10::function_ref<void()> first, std::function<void()> again,
                       const std::vector<at::Tensor>& inputs,
                       const std::vector<at::Tensor>& buffers);

}  // namespace detail

/// Returns `function(inputs...)` without keeping its activations: the backward pass calls it again,
/// like `torch.utils.checkpoint`. The second call draws the same random numbers, computes in the
/// same precision, and leaves the buffers of `module`, such as batch norm's, as they are.
///
/// `function` outlives this call, so it must not capture local variables by reference.
template <class Function, class... Inputs>
auto recompute(const torch::nn::Module& module, Function function, const Inputs&... inputs) {
  if (!c10::GradMode::is_enabled()) return function(inputs...);
  std::vector<at::Tensor> tensors = module.parameters();
  [[maybe_unused]] const auto list = [&](const auto& input) {
    if constexpr (std::is_convertible_v<decltype(input), at::Tensor>) tensors.push_back(input);
  };
  (list(inputs), ...);
  std::optional<decltype(function(inputs...))> result;
  detail::run_and_recompute([&] { result.emplace(function(inputs...)); },
                            [=]() mutable { function(inputs...); }, tensors, module.buffers());
  return std::move(result).value();
}

/// `module->forward(inputs...)`, recomputed if the `Recompute` callback names the module.
template <class Pointer, class... Inputs>
auto recompute_if_named(const Pointer& module, const Inputs&... inputs) {
  // A const ModuleHolder would give only const access.
  auto forward = [own = module](const auto&... values) mutable { return own->forward(values...); };
  if (!detail::claim_recomputation(*module)) return forward(inputs...);
  return recompute(*module, forward, inputs...);
}

}  // namespace fulmen
