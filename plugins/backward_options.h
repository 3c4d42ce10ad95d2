#pragma once

#include <optional>

namespace fulmen {

/// The arguments of PyTorch's `backward`.
struct BackwardOptions {
  /// Keeps the graph for another backward pass. Unset, it follows `create_graph`.
  std::optional<bool> retain_graph;
  /// Makes the gradients differentiable. Like the gradients, their graph includes the loss scale.
  bool create_graph = false;
};

}  // namespace fulmen
