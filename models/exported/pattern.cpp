#include <fulmen/models/exported/pattern.h>

#include <cmath>

namespace fulmen::detail {
namespace {

// A longer chain is no model's, and following it from every node would take quadratic time.
constexpr int kLongestChain = 8;

bool is_near(const Operand& operand, double wanted) {
  const c10::IValue& constant = operand.constant;
  if (operand.kind != Operand::Kind::constant || !(constant.isTensor() || constant.isScalar()))
    return false;
  const at::Scalar given = constant.isTensor() ? constant.toTensor().item() : constant.toScalar();
  return !given.isComplex() && std::abs(given.toDouble() - wanted) <= 1e-6 * std::abs(wanted);
}

bool has_defaults_from(const GraphNode& node, size_t first) {
  for (size_t index = first; index < node.operands.size(); ++index) {
    const Operand& operand = node.operands[index];
    const auto& usual = node.op->schema().arguments()[index].default_value();
    if (!usual || operand.kind != Operand::Kind::constant || operand.constant.isTensor() ||
        operand.constant != *usual)
      return false;
  }
  return true;
}

}  // namespace

std::string operator_name(const GraphNode& node) {
  return node.op ? c10::toString(node.op->operator_name()).substr(std::strlen("aten::")) : "";
}

Matcher::Matcher(const Graph& graph) : graph_(graph), producers_(graph.value_count) {
  for (const GraphNode& node : graph.nodes) {
    if (node.result_count == 1) producers_[node.first_result] = names_.size();
    names_.push_back(operator_name(node));
  }
}

std::optional<Match> Matcher::match(const Pattern& pattern, size_t place) const {
  const GraphNode& node = graph_.nodes[place];
  Match match;
  if (node.result_count == 1 &&
      matches(pattern, {.kind = Operand::Kind::value, .value = node.first_result}, match))
    return match;
  return std::nullopt;
}

bool Matcher::try_to_match(const Pattern& pattern, const Operand& operand, Match& match) const {
  Match attempt = match;
  if (!matches(pattern, operand, attempt)) return false;
  match = std::move(attempt);
  return true;
}

bool Matcher::matches(const Pattern& pattern, const Operand& operand, Match& match) const {
  const bool is_value = operand.is_value();
  switch (pattern.kind) {
    case Pattern::Kind::anything:
      return true;
    case Pattern::Kind::constant:
      return is_near(operand, pattern.value);
    case Pattern::Kind::capture: {
      const auto [known, is_new] = match.captured.emplace(pattern.value, operand);
      return is_new || (is_value && known->second.kind == operand.kind &&
                        known->second.value == operand.value);
    }
    case Pattern::Kind::list:
      return std::ranges::equal(
          pattern.operands, operand.items,
          [&](const Pattern& item, const Operand& own) { return matches(item, own, match); });
    case Pattern::Kind::either:
      return std::ranges::any_of(pattern.operands, [&](const Pattern& choice) {
        return try_to_match(choice, operand, match);
      });
    case Pattern::Kind::chain:
      return matches_chain(pattern, operand, match);
    case Pattern::Kind::call:
      break;
  }
  return is_value && producers_[operand.value] &&
         matches_call(pattern, *producers_[operand.value], match);
}

bool Matcher::matches_chain(const Pattern& pattern, const Operand& operand, Match& match) const {
  const Operand* inner = &operand;
  for (int count = 0; count < kLongestChain && try_to_match(pattern.operands[0], *inner, match);
       ++count)
    inner = &graph_.nodes[*producers_[inner->value]].operands.front();
  return matches(pattern.operands[1], *inner, match);
}

bool Matcher::matches_call(const Pattern& pattern, size_t place, Match& match) const {
  const GraphNode& node = graph_.nodes[place];
  const std::string& name = names_[place];
  const size_t count = std::min(pattern.operands.size(), node.operands.size());
  if (!pattern.names.contains(name) || !has_defaults_from(node, count)) return false;
  const bool commutes = name == "mul.Tensor" || name == "add.Tensor" || name == "add_.Tensor";
  for (size_t swap = 0; swap < (commutes ? 2 : 1); ++swap) {
    Match attempt = match;
    size_t index = 0;
    while (index < count && matches(pattern.operands[index], node.operands[index ^ swap], attempt))
      ++index;
    if (index < count) continue;
    match = std::move(attempt);
    match.nodes.insert(place);
    return true;
  }
  return false;
}

}  // namespace fulmen::detail
