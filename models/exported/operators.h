#pragma once

#include <fulmen/models/exported/graph.h>

namespace fulmen::detail {

/// The ATen operator for a name such as "torch.ops.aten.add.Tensor". Nothing if LibTorch lacks it,
/// or if it does anything but compute on tensors.
std::optional<c10::OperatorHandle> tensor_operator_named(const std::string& target);

/// Which of `train()` and `eval()` a graph shows the marks of.
struct BakedMode {
  bool training = false;
  bool evaluation = false;

  void add(const GraphNode& node);
};

/// The place of an argument in the node's operands, if its operator has one of this name.
std::optional<size_t> argument_named(const GraphNode& node, const std::string& name);

/// A number as LibTorch takes it in the place of a tensor. It does not widen the result's type.
at::Tensor wrapped_number(const c10::IValue& number);

}  // namespace fulmen::detail
