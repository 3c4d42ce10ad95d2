#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <fulmen/metrics/metric.h>
#include <fulmen/models/exported/arithmetic.h>

#include <ranges>

// An exported graph, ready to run. Its values are numbered in the order in which they come about:
// first the inputs, then each node's results.
namespace fulmen::detail {

struct Operand {
  enum class Kind : uint8_t {
    constant,
    value,
    /// A number that stands for a tensor, as in `x / batch_size`.
    value_as_tensor,
    value_as_double,
    list,
    /// Whichever device the network is on now.
    device,
  };

  Kind kind = Kind::constant;
  c10::IValue constant;
  size_t value = 0;
  std::vector<Operand> items;
  c10::TypePtr item_type;

  bool is_value() const { return kind == Kind::value; }
  /// Calls `visit` with the number of each value that it reads.
  void for_each_value(c10::function_ref<void(size_t)> visit) const {
    if (kind == Kind::value || kind == Kind::value_as_tensor || kind == Kind::value_as_double)
      visit(value);
    for (const Operand& item : items) item.for_each_value(visit);
  }
};

inline void for_each_value(const std::vector<Operand>& operands,
                           c10::function_ref<void(size_t)> visit) {
  for (const Operand& operand : operands) operand.for_each_value(visit);
}

struct PythonModule {
  std::string name;
  std::string class_name;
};

struct Fusion;
struct Graph;

struct GraphNode {
  /// How it runs its `graphs`, if it has any.
  enum class Kind : uint8_t { plain, grad_mode, autocast, cond, while_loop };
  enum class Number : uint8_t { integer, real, boolean };

  Kind kind = Kind::plain;
  std::optional<c10::OperatorHandle> op;
  /// Set for a node that stands for `parts`, which run in its place if the fusion cannot.
  const Fusion* fusion = nullptr;
  std::vector<GraphNode> parts;
  /// Whether the graph returns a value that only the parts compute, such as the logits.
  bool skips_outputs = false;
  std::optional<size_t> batch_norm_module;
  const Arithmetic* arithmetic = nullptr;
  Number number = Number::integer;
  /// Set for a node that gives this metric's value for one batch.
  std::shared_ptr<const Metric> metric;
  /// For an operator, all that its schema lists.
  std::vector<Operand> operands;
  std::vector<Graph> graphs;

  /// The numbers of its results.
  auto results() const { return std::views::iota(first_result, first_result + result_count); }
  /// Whether it writes to one of its operands.
  bool writes_in_place() const { return op && op->schema().is_mutable(); }

  size_t first_result = 0;
  size_t result_count = 0;
  /// The values that nothing after this node reads.
  std::vector<size_t> last_reads;
  /// The Python modules that it ran in, outermost first, by their numbers in the program.
  std::vector<size_t> modules;
  /// False if no weight and no floating-point input goes into it, as for a table of positions.
  bool reads_activations = false;
  /// The first call of the network in which its operands had types that it does not take together.
  mutable int64_t has_mixed_types_since = std::numeric_limits<int64_t>::max();
};

struct Graph {
  size_t input_count = 0;
  size_t value_count = 0;
  std::vector<GraphNode> nodes;
  std::vector<Operand> outputs;
  /// Whether images may be channels-last here, where they were contiguous in Python.
  bool may_be_channels_last = false;
};

}  // namespace fulmen::detail
