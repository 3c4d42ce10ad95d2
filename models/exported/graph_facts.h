#pragma once

#include <fulmen/models/exported/graph.h>

// What a graph's operations tell of its results. Ask before the graph is fused.
namespace fulmen::detail {

/// What a loss is the mean of.
struct LossTerms {
  enum class Kind : uint8_t {
    /// The labels of a cross entropy, and then its class weights if it has any.
    labels,
    /// The sum that it is divided by.
    divisor,
    /// The values that a mask has picked.
    picked,
  };

  Kind kind = Kind::labels;
  /// The graph's values that tell how many terms there are.
  std::vector<Operand> operands;
  int64_t ignore_index = -100;
  /// The input that the labels are, if they are only reshaped, and perhaps moved on by one place.
  std::optional<size_t> labels_input;
  bool shifts_labels = false;

  /// The loss's weight beside that of another batch. `values` are those of `operands`.
  std::optional<double> weight(const std::vector<at::Tensor>& values) const;
};

class GraphFacts {
 public:
  explicit GraphFacts(const Graph& graph);

  /// Nothing for a loss that is no such mean, as that of a regression.
  std::optional<LossTerms> terms_of(const Operand& loss, const std::vector<size_t>& weights) const;
  /// Whether it comes from a sigmoid or a softmax.
  bool is_probability(const Operand& result) const;
  /// For each of the graph's values, whether these inputs go into it by more than their sizes.
  std::vector<bool> values_from(const std::vector<size_t>& inputs) const;
  /// The part of the graph that computes `results`, if it needs no other than these inputs, draws
  /// no random numbers, and reads nothing that is written in place.
  std::optional<Graph> part_for(const std::vector<Operand>& results,
                                const std::vector<size_t>& inputs) const;

 private:
  /// Null for an input or a constant.
  const GraphNode* producer(const Operand& operand) const;
  /// The producer, looking through views and casts.
  const GraphNode* source(const Operand& operand) const;
  LossTerms terms_of_cross_entropy(const GraphNode& node) const;
  std::optional<LossTerms> terms_of(const Operand& loss, const std::vector<bool>& are_trained,
                                    int depth) const;

  const Graph& graph_;
  std::vector<const GraphNode*> producers_;
  /// For each value, the value that it is a view of, or itself. A write to a view changes its base.
  std::vector<size_t> bases_;
};

}  // namespace fulmen::detail
