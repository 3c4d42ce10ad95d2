#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/variable.h>

#include <unordered_set>

namespace fulmen::detail {

/// The tensor whose gradient this node adds up, or null.
inline const at::Tensor* leaf_of(const torch::autograd::Node& node) {
  using torch::autograd::AccumulateGrad;
  if (node.num_outputs() > 0 || typeid(node) != typeid(AccumulateGrad)) return nullptr;
  return &static_cast<const AccumulateGrad&>(node).variable;
}

/// Calls `visit` once with each node of the loss's backward pass.
void for_each_node(const at::Tensor& loss, const auto& visit) {
  using torch::autograd::Node;
  std::vector<Node*> waiting;
  if (loss.grad_fn()) waiting.push_back(loss.grad_fn().get());
  std::unordered_set<const Node*> seen;
  while (!waiting.empty()) {
    Node& node = *waiting.back();
    waiting.pop_back();
    visit(node);
    for (const torch::autograd::Edge& edge : node.next_edges()) {
      // Most nodes have one owner, and so cannot be met again.
      if (edge.function &&
          (edge.function.use_count() == 1 || seen.insert(edge.function.get()).second))
        waiting.push_back(edge.function.get());
    }
  }
}

}  // namespace fulmen::detail
