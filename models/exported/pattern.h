#pragma once

#include <fulmen/models/exported/graph.h>

#include <map>
#include <set>

namespace fulmen::detail {

/// A tree of operators, to be looked for in a graph.
struct Pattern {
  enum class Kind : uint8_t { anything, capture, constant, call, list, either, chain };

  /// Any operand.
  Pattern() = default;
  /// This number, to a millionth.
  static Pattern number(double value) { return {Kind::constant, value}; }
  /// Any operand, which becomes the match's operand at `place`. A place used twice has one value.
  static Pattern capture(size_t place) { return {Kind::capture, static_cast<double>(place)}; }
  /// An operator with one of these names, such as "mul.Tensor". The operands that are not listed
  /// must have their defaults. Sums and products match in either order.
  static Pattern call(std::set<std::string> names, std::vector<Pattern> operands) {
    return {Kind::call, 0, std::move(names), std::move(operands)};
  }
  static Pattern list(std::vector<Pattern> items) { return {Kind::list, 0, {}, std::move(items)}; }
  /// The first of these that matches.
  static Pattern either(std::vector<Pattern> choices) {
    return {Kind::either, 0, {}, std::move(choices)};
  }
  /// `inner`, within any number of `step`s, each of which takes the last as its first operand.
  static Pattern chain(Pattern step, Pattern inner) {
    return {Kind::chain, 0, {}, {std::move(step), std::move(inner)}};
  }

  Kind kind = Kind::anything;
  double value = 0;
  std::set<std::string> names;
  std::vector<Pattern> operands;

 private:
  Pattern(Kind own_kind, double own_value, std::set<std::string> own_names = {},
          std::vector<Pattern> parts = {})
      : kind(own_kind), value(own_value), names(std::move(own_names)), operands(std::move(parts)) {}
};

struct Match {
  std::map<size_t, Operand> captured;
  /// Places in the graph's nodes.
  std::set<size_t> nodes;
};

/// The operator's name without "aten::", with its overload if it has one. Empty for other nodes.
std::string operator_name(const GraphNode& node);

class Matcher {
 public:
  explicit Matcher(const Graph& graph);
  /// The pattern, if the node at `place` is its root.
  std::optional<Match> match(const Pattern& pattern, size_t place) const;

 private:
  /// These may have added to `match` when they fail.
  bool matches(const Pattern& pattern, const Operand& operand, Match& match) const;
  bool matches_call(const Pattern& pattern, size_t place, Match& match) const;
  bool matches_chain(const Pattern& pattern, const Operand& operand, Match& match) const;
  /// This leaves it as it was.
  bool try_to_match(const Pattern& pattern, const Operand& operand, Match& match) const;

  const Graph& graph_;
  std::vector<std::string> names_;
  /// For each value, the place of the node that has it as its only result.
  std::vector<std::optional<size_t>> producers_;
};

}  // namespace fulmen::detail
