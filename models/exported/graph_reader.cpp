#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/models/exported/fuse.h>
#include <fulmen/models/exported/graph_reader.h>
#include <fulmen/models/exported/metric_specs.h>

namespace fulmen::detail {
namespace {

using NodeKind = GraphNode::Kind;

constexpr size_t kMostNodes = 1'000'000;
constexpr int kDeepestNesting = 32;

std::optional<NodeKind> control_flow_named(const std::string& target) {
  if (target == "torch.ops.higher_order.wrap_with_set_grad_enabled") return NodeKind::grad_mode;
  if (target == "torch.ops.higher_order.wrap_with_autocast") return NodeKind::autocast;
  if (target == "torch.ops.higher_order.cond") return NodeKind::cond;
  if (target == "torch.ops.higher_order.while_loop") return NodeKind::while_loop;
  return std::nullopt;
}

void read_arguments(const Json& inputs, GraphNode& node, const ValueNames& values) {
  const c10::FunctionSchema& schema = node.op.value().schema();
  for (const Json& input : inputs) {
    const auto name = input.at("name").get<std::string>();
    if (argument_named(node, name)) continue;
    throw InputError(fmt::format(
        "it passes '{:.50}' to {}, which has no such argument in this LibTorch. Export the model "
        "with the PyTorch that `fulmen --version` names.",
        name, schema.name()));
  }
  for (const c10::Argument& wanted : schema.arguments()) {
    const auto given = std::ranges::find_if(
        inputs, [&](const Json& input) { return input.at("name") == wanted.name(); });
    if (given != inputs.end()) {
      node.operands.push_back(values.conformed(given->at("arg"), wanted));
    } else if (const auto& fallback = wanted.default_value()) {
      node.operands.push_back({.constant = *fallback});
    } else {
      throw InputError(fmt::format("it calls {} without '{}'", schema.name(), wanted.name()));
    }
  }
}

void read_arithmetic(const Json& json, GraphNode& node, const ValueNames& values) {
  for (const Json& input : json.at("inputs")) values.flatten_into(node.operands, input.at("arg"));
  if (!node.arithmetic->takes(node.operands.size())) throw InputError("its graph is damaged");
  const std::string_view result = alternative_in(json.at("outputs").at(0)).first;
  if (result == "as_sym_float") node.number = GraphNode::Number::real;
  if (result == "as_sym_bool") node.number = GraphNode::Number::boolean;
}

void read_metric(const Json& inputs, GraphNode& node, const ValueNames& values) {
  for (const size_t place : {0, 1}) values.flatten_into(node.operands, inputs.at(place).at("arg"));
  if (node.operands.size() != 2) throw InputError("its graph is damaged");
  node.metric =
      metric_of_spec(Json::parse(inputs.at(2).at("arg").at("as_string").get<std::string>()));
}

}  // namespace

size_t setting_count(NodeKind kind) {
  return kind == NodeKind::autocast ? 4 : kind == NodeKind::while_loop ? 0 : 1;
}

Graph GraphReader::read(const Json& graph, const std::vector<bool>& are_activations) {
  Graph result = read_graph(graph, are_activations, 0);
  if (missing_operators_.empty()) return result;
  throw InputError(fmt::format(
      "it calls operators that fulmen does not run: {:.2000}. A graph may call only LibTorch's own "
      "tensor operations, and none that reads files or prints. Replace them in the model, and "
      "export it again.",
      fmt::format("{}", fmt::join(missing_operators_, ", "))));
}

Graph GraphReader::read_graph(const Json& json, const std::vector<bool>& are_activations,
                              int depth) {
  node_count_ += json.at("nodes").size();
  if (node_count_ > kMostNodes || depth > kDeepestNesting) {
    throw InputError(fmt::format(
        "its graph has more than {} nodes, or is nested more than {} levels deep. Export a smaller "
        "part of the model.",
        kMostNodes, kDeepestNesting));
  }
  Graph graph;
  ValueNames values;
  for (const Json& input : json.at("inputs"))
    values.define(input,
                  values.count() < are_activations.size() && are_activations[values.count()]);
  graph.input_count = values.count();
  if (graph.input_count != are_activations.size()) throw InputError("its graph is damaged");
  for (const Json& entry : json.at("nodes")) {
    // It asserts the types that were traced, which a precision is meant to change.
    if (entry.at("target") == "torch.ops.aten._assert_tensor_metadata.default") continue;
    GraphNode node = read_node(entry, values, depth);
    node.reads_activations = std::ranges::any_of(
        node.operands, [&](const Operand& operand) { return values.reads_activations(operand); });
    node.first_result = values.count();
    if (!node.op || !node.op->schema().returns().empty()) {
      for (const Json& output : entry.at("outputs")) values.define(output, node.reads_activations);
    }
    node.result_count = values.count() - node.first_result;
    graph.nodes.push_back(std::move(node));
  }
  for (const Json& output : json.at("outputs")) values.flatten_into(graph.outputs, output);
  graph.value_count = values.count();
  note_last_reads(graph);
  return graph;
}

GraphNode GraphReader::read_node(const Json& json, const ValueNames& values, int depth) {
  const auto& target = json.at("target").get_ref<const std::string&>();
  GraphNode node{.op = tensor_operator_named(target), .modules = modules_of(json)};
  if (!target.starts_with("torch.ops.")) node.arithmetic = arithmetic_named(target);
  if (node.op) {
    read_arguments(json.at("inputs"), node, values);
    if (target == "torch.ops.aten.batch_norm.default" && !node.modules.empty())
      node.batch_norm_module = node.modules.back();
    mode.add(node);
  } else if (node.arithmetic != nullptr) {
    read_arithmetic(json, node, values);
  } else if (target == "torch.ops.fulmen.metric.default") {
    read_metric(json.at("inputs"), node, values);
  } else if (const auto kind = control_flow_named(target)) {
    node.kind = *kind;
    read_control_flow(json.at("inputs"), node, values, depth);
  } else {
    missing_operators_.insert(target);
  }
  return node;
}

void GraphReader::read_control_flow(const Json& inputs, GraphNode& node, const ValueNames& values,
                                    int depth) {
  std::vector<const Json*> graphs;
  for (const Json& input : inputs) {
    const Json& argument = input.at("arg");
    if (argument.contains("as_graph")) {
      graphs.push_back(&argument.at("as_graph").at("graph"));
    } else {
      values.flatten_into(node.operands, argument);
    }
  }
  const size_t settings = setting_count(node.kind);
  const bool has_two = node.kind == NodeKind::cond || node.kind == NodeKind::while_loop;
  if (graphs.size() != (has_two ? 2 : 1) || node.operands.size() < settings)
    throw InputError("its graph is damaged");
  std::vector<bool> are_activations;
  for (const Operand& operand : std::span(node.operands).subspan(settings)) {
    // What a loop carries may start as zeros, and take up activations later.
    are_activations.push_back(values.reads_activations(operand) ||
                              node.kind == NodeKind::while_loop);
  }
  for (const Json* graph : graphs)
    node.graphs.push_back(read_graph(*graph, are_activations, depth + 1));
}

// The stack is "key,name,class;key,name,class". Nodes that export has added itself have none.
const std::vector<size_t>& GraphReader::modules_of(const Json& node) {
  const std::string stack = node.at("metadata").value("nn_module_stack", "");
  if (stack.empty() || stack.starts_with("_empty_nn_module_stack")) return last_modules_;
  last_modules_.clear();
  for (const std::string& entry : split(stack, ';')) {
    const std::vector<std::string> fields = split(entry, ',');
    if (fields.size() != 3 || fields[1].empty()) continue;
    const auto [known, is_new] = module_numbers_.try_emplace(fields[1], modules.size());
    if (is_new) modules.push_back({fields[1], fields[2].substr(fields[2].rfind('.') + 1)});
    last_modules_.push_back(known->second);
  }
  return last_modules_;
}

}  // namespace fulmen::detail
