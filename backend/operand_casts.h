#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/backend/forward_scope.h>

#include <vector>

namespace fulmen::detail {

/// What a model with 16-bit weights needs done to its operands. It runs without autocast, which
/// would do the like.
struct OperandRules {
  /// The type of the weights.
  at::ScalarType narrow;
  /// If there are any, layers take mixed types too. One with such a tensor among its operands
  /// computes in float32, and any other in the narrow type.
  std::vector<at::Tensor> float32_tensors;
};

/// Registers the kernels that the function below switches on.
void install_operand_casts(bool with_layers);

/// Within the scope, LibTorch's loss functions convert 16-bit inputs to float32, and layers follow
/// the rules.
void enter_operand_casts(ForwardScope& scope, const OperandRules& rules);

}  // namespace fulmen::detail
