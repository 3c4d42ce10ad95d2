#pragma once

#include <fulmen/models/exported/arguments.h>
#include <fulmen/models/exported/operators.h>

#include <set>

namespace fulmen::detail {

/// Turns the JSON of a graph, and of the graphs inside it, into nodes that are ready to run.
class GraphReader {
 public:
  /// `are_activations` has a flag for each input; see GraphNode::reads_activations. Throws
  /// InputError with the bare cause, in which all the operators are listed that cannot be run.
  Graph read(const Json& graph, const std::vector<bool>& are_activations);

  /// `GraphNode::modules` holds indices into this.
  std::vector<PythonModule> modules;
  BakedMode mode;

 private:
  Graph read_graph(const Json& json, const std::vector<bool>& are_activations, int depth);
  GraphNode read_node(const Json& json, const ValueNames& values, int depth);
  void read_control_flow(const Json& inputs, GraphNode& node, const ValueNames& values, int depth);
  const std::vector<size_t>& modules_of(const Json& node);

  std::set<std::string> missing_operators_;
  std::unordered_map<std::string, size_t> module_numbers_;
  std::vector<size_t> last_modules_;
  size_t node_count_ = 0;
};

/// How many of a node's first operands say how to run its graphs. The others are their inputs.
size_t setting_count(GraphNode::Kind kind);

}  // namespace fulmen::detail
