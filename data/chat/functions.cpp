// The global functions, and the tests that follow `is`.
#include <fmt/format.h>
#include <fulmen/data/chat/builtins.h>
#include <fulmen/data/chat/operators.h>
#include <fulmen/data/chat/printing.h>

#include <algorithm>
#include <array>
#include <ctime>

namespace fulmen::detail::jinja {
namespace {

Value range_of(const Arguments& arguments) {
  // The limit of Jinja's sandbox.
  constexpr size_t kMostItems = 100'000;
  const bool has_start = arguments.positional.size() > 1;
  const Value stop = arguments.get(has_start ? 1 : 0, "");
  const Value step = arguments.get(2, "", int64_t{1});
  Values items;
  for (Value at = has_start ? arguments.positional[0].integer() : 0;
       step.integer() < 0 ? stop < at : at < stop; at = apply_operator("+", at, step)) {
    if (items.size() == kMostItems) throw TemplateError("a range has more than 100,000 items");
    items.push_back(at);
  }
  return Value::list_of(std::move(items));
}

Entries entries_in(const Arguments& arguments) {
  Entries entries = arguments.positional.empty() ? Entries() : arguments.positional[0].entries();
  entries.insert(entries.end(), arguments.named.begin(), arguments.named.end());
  return entries;
}

std::string time_now(const std::string& format) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 256> text{};
  return {text.data(), std::strftime(text.data(), text.size(), format.c_str(), &local)};
}

using Function = Value (*)(const Arguments&);
constexpr auto kFunctions = std::to_array<Named<Function>>({
    {"dict", [](const Arguments& a) { return Value::dict_of(entries_in(a)); }},
    {"namespace", [](const Arguments& a) { return Value::dict_of(entries_in(a), true); }},
    {"raise_exception",
     [](const Arguments& a) -> Value {
       throw TemplateError(
           fmt::format("it says \"{:.300}\"", printed(a.get(0, "message")).bytes()));
     }},
    {"range", range_of},
    {"strftime_now",
     [](const Arguments& a) -> Value { return time_now(a.get(0, "format").text().bytes()); }},
});

bool has_items(const Value& v) {
  return v.is<Text>() || v.is<List>() || v.is_mapping() || v.is<Undefined>();
}

bool has_case(const Value& value, const char* own, const char* other) {
  const Value text = printed(value);
  return call_method(own, text, {}) == text && call_method(other, text, {}) != text;
}

using Property = bool (*)(const Value&);
constexpr auto kProperties = std::to_array<Named<Property>>({
    {"boolean", [](const Value& v) { return v.is<bool>(); }},
    {"callable", [](const Value& v) { return v.is<Macro>(); }},
    {"defined", [](const Value& v) { return !v.is<Undefined>(); }},
    {"even", [](const Value& v) { return v.integer() % 2 == 0; }},
    {"false", [](const Value& v) { return v.is<bool>() && !v.is_true(); }},
    {"float", [](const Value& v) { return v.is<double>(); }},
    {"integer", [](const Value& v) { return v.is<int64_t>(); }},
    {"iterable", has_items},
    {"lower", [](const Value& v) { return has_case(v, "lower", "upper"); }},
    {"mapping", [](const Value& v) { return v.is_mapping(); }},
    {"none", [](const Value& v) { return v.is_none(); }},
    {"number", [](const Value& v) { return v.is_number(); }},
    {"odd", [](const Value& v) { return v.integer() % 2 != 0; }},
    {"sequence", has_items},
    {"string", [](const Value& v) { return v.is<Text>(); }},
    {"true", [](const Value& v) { return v.is<bool>() && v.is_true(); }},
    {"undefined", [](const Value& v) { return v.is<Undefined>(); }},
    {"upper", [](const Value& v) { return has_case(v, "upper", "lower"); }},
});

constexpr auto kComparisons = std::to_array<Named<std::string_view>>({
    {"eq", "=="},
    {"equalto", "=="},
    {"ne", "!="},
    {"lt", "<"},
    {"le", "<="},
    {"gt", ">"},
    {"lessthan", "<"},
    {"greaterthan", ">"},
    {"ge", ">="},
    {"in", "in"},
});

}  // namespace

Value Arguments::get(size_t place, const char* name, Value fallback) const {
  if (place < positional.size()) return positional[place];
  for (const auto& [key, value] : named) {
    if (key.text().bytes() == name) return value;
  }
  return fallback;
}

Arguments Arguments::after(size_t count) const {
  const auto skipped = static_cast<ptrdiff_t>(std::min(count, positional.size()));
  return {{positional.begin() + skipped, positional.end()}, named};
}

bool is_function(const std::string& name) { return find_named(kFunctions, name) != nullptr; }

Value call_function(const std::string& name, const Arguments& arguments) {
  if (!is_function(name)) throw TemplateError(fmt::format("fulmen lacks the function '{}'", name));
  return find_named(kFunctions, name)(arguments);
}

bool passes_test(const std::string& name, const Value& subject, const Arguments& arguments) {
  if (const auto found = find_named(kProperties, name)) return found(subject);
  const Value other = arguments.get(0, "");
  if (name == "sameas") return subject == other && subject.is<bool>() == other.is<bool>();
  if (name == "divisibleby") return !apply_operator("%", subject, other).is_true();
  for (const auto& [word, symbol] : kComparisons) {
    if (name == word || name == symbol) return apply_operator(symbol, subject, other).is_true();
  }
  throw TemplateError(fmt::format("fulmen lacks the test '{}'", name));
}

}  // namespace fulmen::detail::jinja
