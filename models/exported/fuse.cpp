#include <fulmen/models/exported/fuse.h>
#include <fulmen/models/exported/fusions.h>

#include <ranges>

namespace fulmen::detail {
namespace {

// A match is checked against every node that it spans.
constexpr size_t kWidestMatch = 200;

std::set<size_t> values_read_by(const GraphNode& node) {
  std::set<size_t> values;
  for_each_value(node.operands, [&](size_t value) { values.insert(value); });
  return values;
}

// For each value, the places of the nodes that read it.
std::vector<std::vector<size_t>> readers_in(const Graph& graph) {
  std::vector<std::vector<size_t>> readers(graph.value_count);
  for (size_t place = 0; place < graph.nodes.size(); ++place) {
    for (const size_t value : values_read_by(graph.nodes[place])) readers[value].push_back(place);
  }
  return readers;
}

// Convolutional networks run faster channels-last. That is safe if nothing asks for strides, and no
// memory is written under one name and read under another.
bool can_run_channels_last(const Graph& graph) {
  static const std::set<std::string> kNeedTracedLayout = {
      "as_strided", "as_strided_",     "sym_stride.int", "_unsafe_view", "view_as",
      "view.dtype", "view_as_complex", "convolution",    "_convolution"};
  const auto readers = readers_in(graph);
  std::vector<bool> is_written(graph.value_count);
  bool has_batch_norm = false;
  // Backwards, so that a view is known to be written to before its base is met.
  for (const GraphNode& node : std::views::reverse(graph.nodes)) {
    if (!node.reads_activations) continue;
    const std::string name = operator_name(node);
    if (!node.op || kNeedTracedLayout.contains(name)) return false;
    has_batch_norm = has_batch_norm || name == "batch_norm";
    const Operand& first = node.operands.front();
    if (!first.is_value()) continue;
    if (node.writes_in_place()) {
      is_written[first.value] = true;
    } else if (node.op->schema().arguments().front().alias_info() != nullptr) {
      const auto written = [&](size_t value) -> bool { return is_written[value]; };
      if (!written(first.value) && std::ranges::none_of(node.results(), written)) continue;
      if (readers[first.value].size() > 1 || first.value < graph.input_count) return false;
      is_written[first.value] = true;
    }
  }
  return has_batch_norm;
}

// A trace leaves out a `contiguous` that its example did not need. Other strides may need it.
void copy_where_views_fail(Graph& graph) {
  for (GraphNode& node : graph.nodes) {
    if (const std::string name = operator_name(node); name == "view" || name == "view_as") {
      node.op = c10::Dispatcher::singleton().findSchemaOrThrow(
          name == "view" ? "aten::reshape" : "aten::reshape_as", "");
    }
    for (Graph& inner : node.graphs) copy_where_views_fail(inner);
  }
}

// Finds the groups of nodes that may run as one, at the place of their last.
class Fuser {
 public:
  explicit Fuser(const Graph& graph)
      : graph_(graph), readers_(readers_in(graph)), is_output_(graph.value_count) {
    for_each_value(graph.outputs, [&](size_t value) { is_output_[value] = true; });
  }

  /// The node for a match at `place`, if there is one among the nodes that are still free.
  std::optional<GraphNode> take(const Fusion& fusion, size_t place) {
    const std::optional<Match> match = matcher_.match(fusion.pattern, place);
    if (!match || !is_closed(*match) || !can_be_put_off(*match)) return std::nullopt;
    GraphNode fused = fused_node(fusion, *match);
    if (fused.skips_outputs && !fusion.may_skip_outputs) return std::nullopt;
    for (const size_t part : match->nodes) is_taken_[part] = true;
    return fused;
  }

  bool is_taken(size_t place) const { return is_taken_[place]; }

 private:
  // Whether no other node reads what the match computes on its way.
  bool is_closed(const Match& match) const {
    const auto is_inside = [&](size_t place) { return match.nodes.contains(place); };
    const auto is_captured = [&](size_t value) {
      return std::ranges::any_of(match.captured | std::views::values, [&](const Operand& operand) {
        return operand.is_value() && operand.value == value;
      });
    };
    return std::ranges::all_of(match.nodes, [&](size_t place) {
      const GraphNode& node = graph_.nodes[place];
      // As in `shortcut += norm(x)`, whose result others may read under the shortcut's name.
      const bool writes_outside =
          node.writes_in_place() && is_captured(node.operands.front().value);
      return !is_taken_[place] && !writes_outside && !is_captured(node.first_result) &&
             (place == *match.nodes.rbegin() ||
              std::ranges::all_of(readers_[node.first_result], is_inside));
    });
  }

  // Whether the nodes in between leave the match's operands as they are.
  bool can_be_put_off(const Match& match) const {
    if (*match.nodes.rbegin() - *match.nodes.begin() > kWidestMatch) return false;
    std::set<size_t> read;
    for (size_t place = *match.nodes.begin(); place < *match.nodes.rbegin(); ++place) {
      const GraphNode& node = graph_.nodes[place];
      const std::set<size_t> own = values_read_by(node);
      if (match.nodes.contains(place)) {
        read.insert(own.begin(), own.end());
        continue;
      }
      const bool shares =
          std::ranges::any_of(own, [&](size_t value) { return read.contains(value); });
      if (!node.graphs.empty() || (node.writes_in_place() && (node.reads_activations || shares)) ||
          (shares && operator_name(node) == "batch_norm"))
        return false;
    }
    return true;
  }

  GraphNode fused_node(const Fusion& fusion, const Match& match) const {
    const GraphNode& last = graph_.nodes[*match.nodes.rbegin()];
    GraphNode fused{.fusion = &fusion,
                    .operands = std::vector<Operand>(fusion.place_count),
                    .first_result = last.first_result,
                    .result_count = 1,
                    .modules = last.modules,
                    .reads_activations = last.reads_activations};
    for (const auto& [place, operand] : match.captured) fused.operands[place] = operand;
    if (fusion.may_round)
      fused.operands.back().constant = static_cast<bool>(are_factors_[last.first_result]);
    std::set<size_t> inner_values;
    for (const size_t place : match.nodes) {
      GraphNode& part = fused.parts.emplace_back(graph_.nodes[place]);
      std::erase_if(part.last_reads, [&](size_t value) { return !inner_values.contains(value); });
      // The parts may need more than the kernel does, such as the sizes of a view.
      for (const size_t value : values_read_by(part)) {
        if (!inner_values.contains(value))
          fused.operands.push_back({.kind = Operand::Kind::value, .value = value});
      }
      inner_values.insert(part.first_result);
      fused.modules.erase(std::ranges::mismatch(fused.modules, part.modules).in1,
                          fused.modules.end());
      if (part.batch_norm_module) fused.batch_norm_module = part.batch_norm_module;
      if (part.first_result != last.first_result && is_output_[part.first_result])
        fused.skips_outputs = true;
    }
    return fused;
  }

  const Graph& graph_;
  Matcher matcher_{graph_};
  std::vector<std::vector<size_t>> readers_;
  std::vector<bool> is_output_;
  std::vector<bool> are_factors_ = autocast_factors(graph_);
  std::vector<bool> is_taken_ = std::vector<bool>(graph_.nodes.size());
};

}  // namespace

std::vector<bool> autocast_factors(const Graph& graph) {
  static const std::set<std::string> kProducts = {
      "linear",   "addmm", "mm", "matmul", "conv1d", "conv2d", "scaled_dot_product_attention",
      "embedding"};
  static const std::set<std::string> kViews = {
      "contiguous", "expand", "reshape", "slice.Tensor", "t", "transpose.int", "unsqueeze", "view"};
  std::vector<bool> are_factors(graph.value_count, true);
  const auto exclude = [&](size_t value) { are_factors[value] = false; };
  for_each_value(graph.outputs, exclude);
  for (const GraphNode& node : std::views::reverse(graph.nodes)) {
    const std::string name = operator_name(node);
    const bool passes_on = kViews.contains(name) && are_factors[node.first_result];
    if (!passes_on && !kProducts.contains(name) && name != "sym_size.int")
      for_each_value(node.operands, exclude);
  }
  return are_factors;
}

void fuse(Graph& graph) {
  std::vector<const Fusion*> wanted;
  for (const Fusion& fusion : fusions()) wanted.push_back(&fusion);
  graph.may_be_channels_last = can_run_channels_last(graph);
  if (graph.may_be_channels_last) wanted.push_back(&channels_last_convolution());
  copy_where_views_fail(graph);
  Fuser fuser(graph);
  std::vector<GraphNode> nodes;
  // Backwards, since a longer match ends later than a shorter one within it.
  for (size_t place = graph.nodes.size(); place-- > 0;) {
    if (fuser.is_taken(place)) continue;
    std::optional<GraphNode> fused;
    for (const Fusion* fusion : wanted) {
      if (!fused) fused = fuser.take(*fusion, place);
    }
    nodes.push_back(fused ? std::move(*fused) : graph.nodes[place]);
  }
  std::ranges::reverse(nodes);
  graph.nodes = std::move(nodes);
  note_last_reads(graph);
}

void note_last_reads(Graph& graph) {
  std::vector<bool> is_read_later(graph.value_count);
  for_each_value(graph.outputs, [&](size_t value) { is_read_later[value] = true; });
  for (GraphNode& node : std::views::reverse(graph.nodes)) {
    node.last_reads.clear();
    const auto note = [&](size_t value) {
      if (!is_read_later[value]) node.last_reads.push_back(value);
      is_read_later[value] = true;
    };
    std::ranges::for_each(node.results(), note);
    for_each_value(node.operands, note);
  }
}

}  // namespace fulmen::detail
