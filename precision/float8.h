#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/backend/forward_scope.h>

namespace fulmen::detail {

/// `input` times the transpose of `weight`, by torchao's recipe of one scale for each tensor. Both
/// are rounded to e4m3, and the result's gradient to e5m2. The result is of the type of `input`.
at::Tensor float8_linear(const at::Tensor& input, const at::Tensor& weight);

/// Registers the kernels that the function below switches on.
void install_float8();

/// Within the scope, and while autocast is on, a product with one of these weights on its right is
/// a `float8_linear`. That is how every linear layer multiplies, whatever its class.
void enter_float8(ForwardScope& scope, const std::vector<at::Tensor>& weights);

}  // namespace fulmen::detail
