#include <fmt/format.h>
#include <fulmen/data/chat/operators.h>
#include <fulmen/data/chat/printing.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail::jinja {
namespace {

bool holds(const Value& whole, const Value& part) {
  if (whole.is<Text>()) return whole.text().bytes().find(part.text().bytes()) != std::string::npos;
  return std::ranges::count(whole.iterated()->items, part) > 0;
}

Value arithmetic(std::string_view symbol, const Value& left, const Value& right) {
  const double a = left.number();
  const double b = right.number();
  if (b == 0 && (symbol.front() == '/' || symbol == "%")) throw TemplateError("it divides by zero");
  if (symbol == "/") return a / b;
  const double result = symbol == "+"    ? a + b
                        : symbol == "-"  ? a - b
                        : symbol == "*"  ? a * b
                        : symbol == "**" ? std::pow(a, b)
                        : symbol == "//" ? std::floor(a / b)
                                         : a - b * std::floor(a / b);
  if (!left.is_integer() || !right.is_integer() || (symbol == "**" && b < 0)) return result;
  if (std::max({std::abs(a), std::abs(b), std::abs(result)}) >= 0x1p53)
    throw TemplateError("an integer is too large to compute with");
  return static_cast<int64_t>(result);
}

Value concatenated(const Value& left, const Value& right) {
  if (left.is<Text>()) {
    Text both = left.text();
    both += right.text();
    return both;
  }
  if (!right.is<List>()) right.refuse("a list");
  Values both = left.items();
  std::ranges::copy(right.as<List>()->items, std::back_inserter(both));
  return Value::list_of(std::move(both), left.as<List>()->kind);
}

Value repeated(Value piece, int64_t times) {
  Value result = slice_of(piece, int64_t{0}, int64_t{0}, nullptr);
  for (; times > 0; times /= 2) {
    if (times % 2 == 1) result = concatenated(result, piece);
    if (times > 1) piece = concatenated(piece, piece);
  }
  return result;
}

Text interpolated(const Text& pattern, const Value& given) {
  const bool is_tuple = given.is<List>() && given.as<List>()->kind == Value::Sequence::tuple;
  const Values values = is_tuple ? given.items() : Values(1, given);
  Text result;
  size_t done = 0;
  size_t used = 0;
  for (size_t mark = 0; (mark = pattern.bytes().find('%', done)) != std::string::npos;
       done = mark + 2) {
    result += pattern.part(done, mark);
    const std::string form = pattern.bytes().substr(mark, 2);
    if (form == "%%") {
      result += "%";
    } else if (used < values.size() &&
               (form == "%s" || (form == "%d" && values[used].is<int64_t>()))) {
      result += printed(values[used++]);
    } else {
      throw TemplateError(fmt::format("fulmen cannot fill in the format '{}'", form));
    }
  }
  return result += pattern.part(done, pattern.size());
}

Value loop_attribute(const Loop& loop, const std::string& name) {
  const Values& items = loop.list->items;
  const int64_t left = std::ssize(items) - loop.index - 1;
  if (name == "index0") return loop.index;
  if (name == "index") return loop.index + 1;
  if (name == "first") return loop.index == 0;
  if (name == "last") return left == 0;
  if (name == "revindex0") return left;
  if (name == "revindex") return left + 1;
  if (name == "length") return std::ssize(items);
  if (name == "previtem" && loop.index > 0) return items[loop.index - 1];
  if (name == "nextitem" && left > 0) return items[loop.index + 1];
  if (name == "depth" || name == "depth0") return int64_t{name == "depth" ? 1 : 0};
  return Undefined{"loop." + name};
}

bool names_dict_method(const Value& subject, const Value& key) {
  if (!subject.is_mapping() || !key.is<Text>()) return false;
  const std::string& name = key.text().bytes();
  return name == "items" || name == "keys" || name == "values" || name == "get";
}

// The places that a slice takes of so many.
std::vector<int64_t> places_in_slice(int64_t size, const Value& start, const Value& stop,
                                     const Value& step) {
  const int64_t stride = step.is_none() ? 1 : std::clamp(step.integer(), -size - 1, size + 1);
  if (stride == 0) throw TemplateError("a slice has the step 0");
  const int64_t lowest = stride > 0 ? 0 : -1;
  const auto place_of = [&](const Value& bound, bool is_low) {
    if (bound.is_none()) return is_low ? lowest : size + lowest;
    const int64_t given = bound.integer();
    return std::clamp(given < 0 ? given + size : given, lowest, size + lowest);
  };
  std::vector<int64_t> places;
  const int64_t end = place_of(stop, stride < 0);
  for (int64_t at = place_of(start, stride > 0); stride > 0 ? at < end : at > end; at += stride)
    places.push_back(at);
  return places;
}

}  // namespace

Value apply_operator(std::string_view symbol, const Value& left, const Value& right) {
  if (symbol == "==" || symbol == "!=") return (left == right) == (symbol == "==");
  if (symbol == "in") return holds(right, left);
  if (symbol.front() == '<') return left < right || (symbol == "<=" && left == right);
  if (symbol.front() == '>') return right < left || (symbol == ">=" && left == right);
  if (symbol == "~") return printed(left) += printed(right);
  if (symbol == "%" && left.is<Text>()) return interpolated(left.text(), right);
  const auto is_sequence = [](const Value& value) { return value.is<Text>() || value.is<List>(); };
  if (symbol == "+" && is_sequence(left)) return concatenated(left, right);
  if (symbol == "*" && is_sequence(left)) return repeated(left, right.integer());
  if (symbol == "*" && is_sequence(right)) return repeated(right, left.integer());
  if (symbol == "+" && right.is<Text>()) left.refuse("a text");
  return arithmetic(symbol, left, right);
}

Value attribute_of(const Value& subject, const Value& name) {
  return names_dict_method(subject, name) ? Macro() : item_of(subject, name);
}

Value item_of(const Value& subject, const Value& key) {
  if (subject.is<Undefined>()) subject.refuse("a dict");
  if (const auto* dict = subject.as<Dict>()) {
    if (const Value* found = dict->find(key)) return *found;
    if (names_dict_method(subject, key)) return Macro();
  } else if (subject.is<Loop>() && key.is<Text>()) {
    return loop_attribute(*subject.as<Loop>(), key.text().bytes());
  } else if (key.is_integer() && (subject.is<List>() || subject.is<Text>())) {
    const std::shared_ptr<const List> list = subject.iterated();
    const int64_t place = key.integer() + (key.integer() < 0 ? std::ssize(list->items) : 0);
    if (place >= 0 && place < std::ssize(list->items)) return list->items[place];
  }
  return Undefined{printed(key).bytes()};
}

Value slice_of(const Value& subject, const Value& start, const Value& stop, const Value& step) {
  if (const auto* list = subject.as<List>()) {
    Values items;
    for (const int64_t place : places_in_slice(std::ssize(list->items), start, stop, step))
      items.push_back(list->items[place]);
    return Value::list_of(std::move(items), list->kind);
  }
  const Text& text = subject.text();
  const std::vector<size_t> starts = text.character_starts();
  const std::vector<int64_t> places = places_in_slice(std::ssize(starts) - 1, start, stop, step);
  if (places.empty()) return text.part(0, 0);
  if (step.is_none()) return text.part(starts[places.front()], starts[places.back() + 1]);
  std::string bytes;
  for (const int64_t at : places)
    bytes.append(text.bytes(), starts[at], starts[at + 1] - starts[at]);
  return text.rewritten(std::move(bytes));
}

}  // namespace fulmen::detail::jinja
