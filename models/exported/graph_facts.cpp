#include <ATen/core/Reduction.h>
#include <fulmen/models/exported/graph_facts.h>
#include <fulmen/models/exported/operators.h>

#include <numeric>
#include <ranges>

namespace fulmen::detail {
namespace {

// Without "aten::" and the overload. Empty for a node that is no tensor operation.
std::string plain_name(const GraphNode* node) {
  const bool has_operands = node != nullptr && node->op && !node->operands.empty();
  return has_operands ? node->op->schema().name().substr(std::strlen("aten::")) : "";
}

bool is_one_of(const GraphNode* node, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, plain_name(node)) > 0;
}

bool keeps_values(const GraphNode* node) {
  return is_one_of(node, {"_to_copy", "_unsafe_view", "alias", "clone", "contiguous", "detach",
                          "flatten", "reshape", "squeeze", "to", "type_as", "unsqueeze", "view"});
}

std::optional<int64_t> integer_in(const GraphNode& node, const char* argument) {
  const std::optional<size_t> place = argument_named(node, argument);
  const bool is_known = place && node.operands[*place].kind == Operand::Kind::constant &&
                        node.operands[*place].constant.isInt();
  return is_known ? std::optional(node.operands[*place].constant.toInt()) : std::nullopt;
}

}  // namespace

std::optional<double> LossTerms::weight(const std::vector<at::Tensor>& values) const {
  const at::Tensor& first = values.front();
  if (kind == Kind::picked) return static_cast<double>(first.numel());
  if (kind == Kind::divisor)
    return first.numel() == 1 ? std::optional(first.item<double>()) : std::nullopt;
  if (first.is_floating_point()) return std::nullopt;
  const at::Tensor labels = first.masked_select(first.ne(ignore_index)).to(at::kLong);
  if (values.size() == 1) return static_cast<double>(labels.numel());
  return values.back().index_select(0, labels).sum(at::kDouble).item<double>();
}

GraphFacts::GraphFacts(const Graph& graph)
    : graph_(graph), producers_(graph.value_count), bases_(graph.value_count) {
  std::iota(bases_.begin(), bases_.end(), 0);
  for (const GraphNode& node : graph.nodes) {
    if (node.result_count > 0) producers_[node.first_result] = &node;
    const bool is_view = !plain_name(&node).empty() && node.operands.front().is_value() &&
                         node.op->schema().arguments().front().alias_info() != nullptr;
    if (!is_view || (!node.writes_in_place() && is_one_of(&node, {"to"}))) continue;
    for (const size_t result : node.results()) bases_[result] = bases_[node.operands.front().value];
  }
}

const GraphNode* GraphFacts::producer(const Operand& operand) const {
  return operand.is_value() ? producers_[operand.value] : nullptr;
}

const GraphNode* GraphFacts::source(const Operand& operand) const {
  const GraphNode* node = producer(operand);
  while (keeps_values(node)) node = producer(node->operands.front());
  return node;
}

bool GraphFacts::is_probability(const Operand& result) const {
  return is_one_of(source(result), {"sigmoid", "sigmoid_", "softmax", "_softmax"});
}

LossTerms GraphFacts::terms_of_cross_entropy(const GraphNode& node) const {
  LossTerms terms{.operands = {node.operands[1]},
                  .ignore_index = integer_in(node, "ignore_index").value_or(-100)};
  if (node.operands[2].is_value()) terms.operands.push_back(node.operands[2]);
  const Operand* labels = &node.operands[1];
  for (const GraphNode* step = producer(*labels); step != nullptr; step = producer(*labels)) {
    if (is_one_of(step, {"slice"}) && integer_in(*step, "start") == 1) {
      terms.shifts_labels = true;
    } else if (!keeps_values(step) && !is_one_of(step, {"pad", "constant_pad_nd", "slice"})) {
      return terms;
    }
    labels = &step->operands.front();
  }
  if (labels->is_value() && labels->value < graph_.input_count) terms.labels_input = labels->value;
  return terms;
}

std::optional<LossTerms> GraphFacts::terms_of(const Operand& loss,
                                              const std::vector<size_t>& weights) const {
  return terms_of(loss, values_from(weights), 0);
}

std::optional<LossTerms> GraphFacts::terms_of(const Operand& loss,
                                              const std::vector<bool>& are_trained,
                                              int depth) const {
  constexpr int kMostArithmetic = 8;
  const GraphNode* node = source(loss);
  if (node == nullptr || depth > kMostArithmetic) return std::nullopt;
  const std::vector<Operand>& operands = node->operands;
  const bool is_mean = integer_in(*node, "reduction") == at::Reduction::Mean;
  if (is_mean && is_one_of(node, {"cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d",
                                  "nll_loss_forward", "nll_loss2d_forward"}))
    return terms_of_cross_entropy(*node);
  if ((is_mean || is_one_of(node, {"mean"})) &&
      is_one_of(source(operands[0]), {"index", "masked_select"}))
    return LossTerms{LossTerms::Kind::picked, {operands[0]}};
  if (!is_one_of(node, {"add", "add_", "sub", "mul", "div"}) || operands.size() < 2)
    return std::nullopt;
  if (is_one_of(node, {"div"}) && is_one_of(source(operands[0]), {"sum"}) &&
      producer(operands[1]) != nullptr && !are_trained[operands[1].value])
    return LossTerms{LossTerms::Kind::divisor, {operands[1]}};
  // A penalty that is added to the main loss has the same weight.
  const std::optional<LossTerms> first = terms_of(operands[0], are_trained, depth + 1);
  return first ? first : terms_of(operands[1], are_trained, depth + 1);
}

std::vector<bool> GraphFacts::values_from(const std::vector<size_t>& inputs) const {
  std::vector<bool> flags(graph_.value_count);
  for (const size_t input : inputs) flags[input] = true;
  for (const GraphNode& node : graph_.nodes) {
    if (is_one_of(&node, {"sym_size", "sym_numel"})) continue;
    bool reads = false;
    for_each_value(node.operands, [&](size_t value) { reads = reads || flags[bases_[value]]; });
    if (!reads) continue;
    for (const size_t result : node.results()) flags[bases_[result]] = true;
  }
  std::vector<bool> found(graph_.value_count);
  for (size_t value = 0; value < found.size(); ++value) found[value] = flags[bases_[value]];
  return found;
}

std::optional<Graph> GraphFacts::part_for(const std::vector<Operand>& results,
                                          const std::vector<size_t>& inputs) const {
  std::vector<bool> is_needed(graph_.value_count);
  const auto need = [&](size_t value) { is_needed[value] = is_needed[bases_[value]] = true; };
  const auto needed = [&](size_t value) -> bool { return is_needed[value]; };
  for_each_value(results, need);
  Graph part{
      .input_count = graph_.input_count, .value_count = graph_.value_count, .outputs = results};
  for (const GraphNode& node : std::views::reverse(graph_.nodes)) {
    if (std::ranges::none_of(node.results(), needed)) continue;
    if (node.op ? node.op->hasTag(at::Tag::nondeterministic_seeded) : node.arithmetic == nullptr)
      return std::nullopt;
    for_each_value(node.operands, need);
    part.nodes.push_back(node);
  }
  std::ranges::reverse(part.nodes);
  for (const GraphNode& node : graph_.nodes) {
    if (node.writes_in_place() && needed(bases_[node.operands.front().value])) return std::nullopt;
  }
  for (const size_t input : inputs) is_needed[input] = false;
  if (std::ranges::any_of(std::views::iota(size_t{0}, graph_.input_count), needed))
    return std::nullopt;
  return part;
}

}  // namespace fulmen::detail
