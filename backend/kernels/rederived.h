#pragma once

#include <torch/csrc/autograd/custom_function.h>

// A kernel's result that is cheap to compute again, from what the kernel has saved, need not be
// saved a second time by the layers that read it. Their backward passes come before the kernel's.
namespace fulmen::detail {

/// Gives the values of the one result of autograd's node.
using Rederive = at::Tensor (*)(torch::autograd::Node& node);

/// Each is null unless the node is that kernel's.
Rederive rms_norm_rederiver(const torch::autograd::Node* node);
Rederive swiglu_rederiver(const torch::autograd::Node* node);

inline Rederive rederiver_of(const torch::autograd::Node* node) {
  const Rederive found = rms_norm_rederiver(node);
  return found != nullptr ? found : swiglu_rederiver(node);
}

/// For a `Function` with a static `result(AutogradContext&)`.
template <class Function>
Rederive rederiver_for(const torch::autograd::Node* node) {
  using Own = torch::autograd::CppNode<Function>;
  if (dynamic_cast<const Own*>(node) == nullptr) return nullptr;
  return [](torch::autograd::Node& own) {
    const c10::AutoGradMode no_grad(false);
    return Function::result(static_cast<Own&>(own).ctx_);
  };
}

/// In a backward pass: these values, standing for one of the running node's inputs. A second
/// derivative goes on through them to whatever computed that input.
inline at::Tensor as_input(size_t place, const at::Tensor& values) {
  at::Tensor input = values.variable_data();
  const torch::autograd::Edge& edge = torch::autograd::get_current_node()->next_edge(place);
  if (edge.is_valid()) torch::autograd::impl::set_gradient_edge(input, edge);
  return input;
}

}  // namespace fulmen::detail
