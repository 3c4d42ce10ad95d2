#include <fulmen/models/exported/arithmetic.h>
#include <fulmen/models/exported/size_expression.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <vector>

namespace fulmen::detail {
namespace {

struct InfixOperator {
  std::string_view token;
  std::string_view name;
  int precedence;
};

// A token comes before those that it starts with.
constexpr InfixOperator kInfixOperators[] = {
    {"or ", "or", 1}, {"and ", "and", 2},     {"<<", "lshift", 8},  {">>", "rshift", 8},
    {"==", "eq", 4},  {"!=", "ne", 4},        {"<=", "le", 4},      {">=", "ge", 4},
    {"<", "lt", 4},   {">", "gt", 4},         {"|", "or_", 5},      {"^", "xor", 6},
    {"&", "and_", 7}, {"+", "add", 9},        {"-", "sub", 9},      {"**", "pow", 12},
    {"*", "mul", 10}, {"//", "floordiv", 10}, {"/", "truediv", 10}, {"%", "mod", 10}};

class SizeEvaluator {
 public:
  SizeEvaluator(std::string_view text, const Sizes& sizes) : rest_(text), sizes_(sizes) {}

  std::optional<double> evaluate() {
    const double value = expression(0, 0);
    return is_known_ && rest_.empty() ? std::optional(value) : std::nullopt;
  }

 private:
  double unknown() {
    is_known_ = false;
    rest_ = {};
    return 0;
  }

  bool next_is(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    return rest_.starts_with(token);
  }

  bool take(std::string_view token) {
    const bool is_next = next_is(token);
    if (is_next) rest_.remove_prefix(token.size());
    return is_next;
  }

  std::string_view take_until(size_t end) {
    const std::string_view taken = rest_.substr(0, end);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  double apply(std::string_view name, const std::vector<double>& operands) {
    const Arithmetic* operation = arithmetic_named(name);
    return operation != nullptr && operation->takes(operands.size()) ? operation->apply(operands)
                                                                     : unknown();
  }

  double size_named(std::string_view name) {
    const auto found = sizes_.find(name);
    return found != sizes_.end() ? found->second : unknown();
  }

  double expression(int tighter_than, int depth) {
    if (depth > 100) return unknown();
    double value = operand(depth);
    while (true) {
      const auto* infix = std::ranges::find_if(
          kInfixOperators, [&](const InfixOperator& each) { return next_is(each.token); });
      if (infix == std::end(kInfixOperators) || infix->precedence <= tighter_than) return value;
      take(infix->token);
      const double right = expression(infix->precedence, depth + 1);
      value = apply(infix->name, {value, right});
    }
  }

  double operand(int depth) {
    if (take("not ")) return apply("not", {expression(3, depth + 1)});
    if (take("-")) return -expression(11, depth + 1);
    if (take("True")) return 1;
    if (take("False")) return 0;
    if (take("Symbol('")) {
      const std::string_view name = take_until(rest_.find('\''));
      take_until(rest_.find(')'));
      return take(")") ? size_named(name) : unknown();
    }
    if (next_is("L[")) return size_named(take_until(rest_.find(']', rest_.find('(')) + 1));
    double number = 0;
    if (const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), number);
        error == std::errc() && std::isdigit(static_cast<unsigned char>(rest_.front())) != 0) {
      take_until(end - rest_.begin());
      return number;
    }
    const std::string_view function = take_until(rest_.find('('));
    if (!take("(")) return unknown();
    std::vector<double> operands = {expression(0, depth + 1)};
    while (take(",")) operands.push_back(expression(0, depth + 1));
    return take(")") ? apply(function.empty() ? "pos" : function, operands) : unknown();
  }

  std::string_view rest_;
  const Sizes& sizes_;
  bool is_known_ = true;
};

}  // namespace

std::optional<double> value_of_expression(std::string_view text, const Sizes& sizes) {
  return SizeEvaluator(text, sizes).evaluate();
}

}  // namespace fulmen::detail
