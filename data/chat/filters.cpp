// What follows `|`.
#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/data/chat/builtins.h>
#include <fulmen/data/chat/operators.h>
#include <fulmen/data/chat/printing.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace fulmen::detail::jinja {
namespace {

Value lazy_list(Values items) { return Value::list_of(std::move(items), Value::Sequence::lazy); }

// `path` is none, an index, or names with dots between them.
Value reached(Value value, const Value& path) {
  if (!path.is<Text>()) return path.is_none() ? value : item_of(value, path);
  for (const std::string& step : split(path.text().bytes(), '.')) {
    const bool is_index = step.size() == 1 && step[0] >= '0' && step[0] <= '9';
    value = item_of(value, is_index ? Value(int64_t{step[0] - '0'}) : Value(step));
  }
  return value;
}

// What the filters that order or compare items go by.
struct SortKey {
  Value operator()(const Value& item) const {
    const Value key = reached(item, path);
    return key.is<Text>() && !minds_case.is_true() ? call_method("lower", key, {}) : key;
  }

  Value minds_case;
  Value path;
};

Values sorted_by(Values items, const SortKey& key, const Value& reverses) {
  std::ranges::stable_sort(items, [&](const Value& a, const Value& b) {
    return reverses.is_true() ? key(b) < key(a) : key(a) < key(b);
  });
  return items;
}

Value extreme_of(const Value& subject, const Arguments& arguments, bool is_largest) {
  const SortKey key{arguments.get(0, "case_sensitive"), arguments.get(1, "attribute")};
  return item_of(Value::list_of(sorted_by(subject.items(), key, is_largest)), int64_t{0});
}

Value unique_in(const Value& subject, const Arguments& arguments) {
  const SortKey key{arguments.get(0, "case_sensitive"), arguments.get(1, "attribute")};
  Values seen;
  Values kept;
  for (const Value& item : subject.items()) {
    if (std::ranges::count(seen, key(item)) > 0) continue;
    seen.push_back(key(item));
    kept.push_back(item);
  }
  return lazy_list(std::move(kept));
}

Value selected(const Value& subject, const Arguments& arguments, bool by_attribute, bool wanted) {
  const Arguments test = arguments.after(by_attribute ? 1 : 0);
  Values kept;
  for (const Value& item : subject.is_true() ? subject.items() : Values()) {
    const Value value = by_attribute ? reached(item, arguments.get(0, "")) : item;
    const bool passes = test.positional.empty()
                            ? value.is_true()
                            : passes_test(test.positional[0].text().bytes(), value, test.after(1));
    if (passes == wanted) kept.push_back(item);
  }
  return lazy_list(std::move(kept));
}

Value mapped(const Value& subject, const Arguments& arguments) {
  Values items = subject.is_true() ? subject.items() : Values();
  for (Value& item : items) {
    if (arguments.positional.empty()) {
      item = reached(item, arguments.get(0, "attribute"));
      if (item.is<Undefined>()) item = arguments.get(0, "default", item);
    } else {
      item = call_filter(arguments.positional[0].text().bytes(), item, arguments.after(1));
    }
  }
  return lazy_list(std::move(items));
}

Value joined(const Value& subject, const Arguments& arguments) {
  Values items = subject.items();
  for (Value& item : items) item = printed(reached(item, arguments.get(1, "attribute")));
  return call_method("join", printed(arguments.get(0, "d", "")), {{Value::list_of(items)}});
}

Value summed(const Value& subject, const Arguments& arguments) {
  Value sum = arguments.get(1, "start", int64_t{0});
  for (const Value& item : subject.items())
    sum = apply_operator("+", sum, reached(item, arguments.get(0, "attribute")));
  return sum;
}

std::string indentation(const Value& width) {
  return (width.is<Text>() ? width : apply_operator("*", " ", width)).text().bytes();
}

Value indented(const Value& subject, const Arguments& arguments) {
  const std::string margin = indentation(arguments.get(0, "width", int64_t{4}));
  const Values lines = call_method("splitlines", apply_operator("+", subject, "\n"), {}).items();
  Text result(arguments.get(1, "first").is_true() ? margin : "");
  for (const Value& line : lines) {
    if (&line != lines.data())
      result += line.is_true() || arguments.get(2, "blank").is_true() ? "\n" + margin : "\n";
    result += line.text();
  }
  return result;
}

// That of transformers, which unlike Jinja's leaves HTML's characters and the order of keys alone.
Value to_json(const Value& subject, const Arguments& arguments) {
  JsonStyle style{.ensures_ascii = arguments.get(0, "ensure_ascii").is_true(),
                  .sorts_keys = arguments.get(3, "sort_keys").is_true()};
  if (const Value indent = arguments.get(1, "indent"); !indent.is_none()) {
    style.indent = indentation(indent);
    style.after_item = ",";
  }
  if (const Value marks = arguments.get(2, "separators"); !marks.is_none()) {
    style.after_item = item_of(marks, int64_t{0}).text().bytes();
    style.after_key = item_of(marks, int64_t{1}).text().bytes();
  }
  return as_json(subject, style);
}

std::optional<double> number_in(const Value& value) {
  if (value.is_number() || value.is<Undefined>()) return value.number();
  const std::string digits = printed(value).stripped(true, true).bytes();
  double number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  return error == std::errc() && *end == '\0' ? std::optional(number) : std::nullopt;
}

Value to_integer(const Value& subject, const Arguments& arguments) {
  const std::optional<double> number = number_in(subject);
  return number && std::abs(*number) < 0x1p63 ? Value(static_cast<int64_t>(*number))
                                              : arguments.get(0, "default", int64_t{0});
}

Value escaped(const Value& subject, const Arguments& /*arguments*/) {
  Value text = printed(subject);
  for (const auto& [mark, entity] :
       {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}})
    text = call_method("replace", text, {{mark, entity}});
  return text;
}

Value or_default(const Value& subject, const Arguments& arguments) {
  const bool is_absent =
      arguments.get(1, "boolean").is_true() ? !subject.is_true() : subject.is<Undefined>();
  return is_absent ? arguments.get(0, "default_value", "") : subject;
}

Value length_of(const Value& subject, const Arguments& /*arguments*/) {
  if (subject.is<Text>()) return std::ssize(subject.text().character_starts()) - 1;
  return std::ssize(subject.iterated()->items);
}

using Given = const Arguments&;
using Filter = Value (*)(const Value&, Given);
constexpr auto kFilters = std::to_array<Named<Filter>>({
    {"abs", [](const Value& v,
               Given) { return apply_operator(v.number() < 0 ? "-" : "+", int64_t{0}, v); }},
    {"count", length_of},
    {"d", or_default},
    {"default", or_default},
    {"dictsort",
     [](const Value& v, Given a) {
       const SortKey key{a.get(0, "case_sensitive"), int64_t{a.get(1, "by") == "value" ? 1 : 0}};
       return Value::list_of(
           sorted_by(call_method("items", v, {}).items(), key, a.get(2, "reverse")));
     }},
    {"e", escaped},
    {"escape", escaped},
    {"first", [](const Value& v, Given) { return item_of(Value::list_of(v.items()), int64_t{0}); }},
    {"float", [](const Value& v,
                 Given a) { return number_in(v) ? *number_in(v) : a.get(0, "default", 0.0); }},
    {"format",
     [](const Value& v, Given a) {
       return apply_operator("%", printed(v), Value::list_of(a.positional, Value::Sequence::tuple));
     }},
    {"indent", indented},
    {"int", to_integer},
    {"items",
     [](const Value& v, Given) {
       return lazy_list((v.is<Undefined>() ? v : call_method("items", v, {})).items());
     }},
    {"join", joined},
    {"last", [](const Value& v, Given) { return item_of(Value::list_of(v.items()), int64_t{-1}); }},
    {"length", length_of},
    {"list", [](const Value& v, Given) { return Value::list_of(v.items()); }},
    {"map", mapped},
    {"max", [](const Value& v, Given a) { return extreme_of(v, a, true); }},
    {"min", [](const Value& v, Given a) { return extreme_of(v, a, false); }},
    {"reject", [](const Value& v, Given a) { return selected(v, a, false, false); }},
    {"rejectattr", [](const Value& v, Given a) { return selected(v, a, true, false); }},
    {"reverse",
     [](const Value& v, Given) {
       return slice_of(v.is<Text>() ? v : lazy_list(v.items()), nullptr, nullptr, int64_t{-1});
     }},
    {"safe", [](const Value& v, Given) -> Value { return printed(v); }},
    {"select", [](const Value& v, Given a) { return selected(v, a, false, true); }},
    {"selectattr", [](const Value& v, Given a) { return selected(v, a, true, true); }},
    {"sort",
     [](const Value& v, Given a) {
       const SortKey key{a.get(1, "case_sensitive"), a.get(2, "attribute")};
       return Value::list_of(sorted_by(v.items(), key, a.get(0, "reverse")));
     }},
    {"string", [](const Value& v, Given) -> Value { return printed(v); }},
    {"sum", summed},
    {"title",
     [](const Value& v, Given) {
       // Unlike Python's, a word goes on after a digit, an apostrophe or an underscore.
       Text result;
       const Text text = printed(v);
       for (size_t begin = 0, end = 0; begin < text.size(); begin = end) {
         end = std::min(text.bytes().find_first_of("-({[< \t\n\r", begin), text.size() - 1) + 1;
         result += call_method("capitalize", text.part(begin, end), {}).text();
       }
       return Value(result);
     }},
    {"tojson", to_json},
    {"trim", [](const Value& v, Given a) { return call_method("strip", printed(v), a); }},
    {"unique", unique_in},
});

}  // namespace

Value call_filter(const std::string& name, const Value& subject, const Arguments& arguments) {
  if (const auto found = find_named(kFilters, name)) return found(subject, arguments);
  if (name == "capitalize" || name == "lower" || name == "upper" || name == "replace")
    return call_method(name, printed(subject), arguments);
  throw TemplateError(fmt::format("fulmen lacks the filter '{}'", name));
}

}  // namespace fulmen::detail::jinja
