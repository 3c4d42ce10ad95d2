#pragma once

#include <fulmen/models/exported/program.h>

namespace fulmen::detail {

/// One run of a program through LibTorch's dispatcher, so that autograd, autocast and fulmen's own
/// kernels see what they would see of a C++ model. A copy repeats parts of it for the backward
/// pass.
struct Interpreter {
  using Values = std::vector<c10::IValue>;

  /// Throws InputError with the bare cause when an operator refuses its operands.
  Values run(const Graph& graph, Values inputs) const;

  std::shared_ptr<const Program> program;
  c10::Device device;
  /// The type that most weights have now.
  at::ScalarType weight_type;
  /// Counts the calls of the network.
  int64_t call_number;
  bool is_training;
  bool may_recompute;
  /// If set, outputs that are not scalars may come back as None.
  bool needs_only_scalars;

 private:
  void run_nodes(std::span<const GraphNode> nodes, Values& values) const;
  /// If the first node is in a module that is to be recomputed, runs all of that module's nodes.
  /// Returns how many it ran.
  size_t run_recomputed(std::span<const GraphNode> nodes, Values& values) const;
  void run_node(const GraphNode& node, Values& values, Values& stack) const;
  /// Leaves the stack empty if the fusion cannot run.
  void run_fusion(const GraphNode& node, Values& stack) const;
  void push_operands(const GraphNode& node, const Values& values, Values& stack) const;
  bool is_instance_norm(const GraphNode& node, const Values& stack) const;
  void call_operator(const GraphNode& node, const Values& values, Values& stack) const;
  Values run_control_flow(const GraphNode& node, Values operands) const;
  c10::IValue value_of(const Operand& operand, const Values& values) const;
};

}  // namespace fulmen::detail
