#pragma once

#include <torch/csrc/autograd/custom_function.h>

namespace fulmen {
namespace detail {
void assume_linear(const std::type_info& node);
}

/// Under a loss scale, fulmen calls the `backward` of your `autograd::Function` a second time, to
/// check that it is linear in the gradient. Call this once to vouch for a class instead.
template <class Function>
void assume_linear_backward() {
  detail::assume_linear(typeid(torch::autograd::CppNode<Function>));
}

}  // namespace fulmen
