#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/error.h>
#include <fulmen/core/node.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace fulmen::detail {
namespace {

template <class Number>
std::optional<Number> parse_number(const std::string& text) {
  std::string digits = lowercase(text);
  if (digits.starts_with('_')) return std::nullopt;
  std::erase(digits, '_');
  if (digits.starts_with('+') && !digits.starts_with("+-")) digits.erase(0, 1);
  if (digits.ends_with(".inf") || digits == ".nan") digits.erase(digits.size() - 4, 1);
  Number value{};
  const char* end = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data(), end, value);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(value) : std::nullopt;
}

}  // namespace

void Location::fail(std::string_view problem) const {
  throw InputError(label.empty() ? std::string(problem) : fmt::format("{}: {}", label, problem));
}

Node Node::scalar(std::string text, Location where) {
  return {.kind = Kind::scalar, .text = std::move(text), .where = std::move(where)};
}

Node Node::string(std::string text, Location where) {
  Node node = scalar(std::move(text), std::move(where));
  node.is_string = true;
  return node;
}

Node Node::list(Location where) { return {.kind = Kind::list, .where = std::move(where)}; }
Node Node::map(Location where) { return {.kind = Kind::map, .where = std::move(where)}; }

const Node* Node::find(std::string_view name) const {
  const auto found = std::ranges::find(children, name, &Node::key);
  return is_map() && found != children.end() ? &*found : nullptr;
}

Node* Node::find(std::string_view name) {
  const auto found = std::ranges::find(children, name, &Node::key);
  return is_map() && found != children.end() ? &*found : nullptr;
}

Node& Node::set(std::string name, Node value) {
  Node* existing = find(name);
  value.key = std::move(name);
  if (value.key_where.label.empty()) value.key_where = value.where;
  return existing != nullptr ? *existing = std::move(value)
                             : children.emplace_back(std::move(value));
}

std::string Node::brief() const {
  if (is_null()) return "null";
  if (is_scalar()) return text;
  std::vector<std::string> parts;
  parts.reserve(children.size());
  for (const Node& child : children) {
    parts.push_back(is_map() ? child.key + ": " + child.brief() : child.brief());
  }
  const std::string inside = fmt::format("{}", fmt::join(parts, ", "));
  return is_map() ? "{" + inside + "}" : "[" + inside + "]";
}

std::optional<double> Node::as_number() const { return parse_number<double>(text); }

std::optional<int64_t> Node::as_integer() const {
  if (const auto exact = parse_number<int64_t>(text)) return exact;
  // 1e5 and 100.0 are whole numbers too.
  const auto number = as_number();
  if (!number || *number != std::floor(*number) || std::abs(*number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(*number);
}

std::optional<bool> Node::as_boolean() const {
  const std::string word = lowercase(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

}  // namespace fulmen::detail
