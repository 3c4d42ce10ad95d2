// Python's methods of texts and dicts.
#include <fmt/format.h>
#include <fulmen/data/chat/builtins.h>
#include <fulmen/data/chat/operators.h>
#include <fulmen/data/chat/printing.h>

#include <algorithm>
#include <unicode/locid.h>
#include <unicode/uchar.h>
#include <unicode/unistr.h>

namespace fulmen::detail::jinja {
namespace {

enum class Case : uint8_t { lower, upper, capitalized, title };

Text in_case(const Text& text, Case wanted) {
  icu::UnicodeString letters = icu::UnicodeString::fromUTF8(text.bytes());
  const icu::Locale& root = icu::Locale::getRoot();
  letters = wanted == Case::upper ? letters.toUpper(root) : letters.toLower(root);
  bool starts_word = wanted == Case::capitalized || wanted == Case::title;
  for (int32_t at = 0; at < letters.length(); at = letters.moveIndex32(at, 1)) {
    const UChar32 letter = letters.char32At(at);
    if (starts_word) letters.replace(at, U16_LENGTH(letter), u_totitle(letter));
    starts_word = wanted == Case::title && u_hasBinaryProperty(letter, UCHAR_CASED) == 0;
  }
  std::string bytes;
  return text.rewritten(letters.toUTF8String(bytes));
}

Value stripped_by(const Text& text, const Arguments& arguments, bool left, bool right) {
  const Value characters = arguments.get(0, "chars");
  return characters.is_none() ? text.stripped(left, right)
                              : text.stripped(left, right, characters.text().bytes());
}

Values words_in(const Text& text, int64_t cuts) {
  const std::string_view bytes = text.bytes();
  Values words;
  for (size_t begin = leading_space(bytes); begin < bytes.size();) {
    size_t end = cuts-- == 0 ? bytes.size() : begin;
    while (end < bytes.size() && leading_space(bytes.substr(end)) == 0) ++end;
    words.emplace_back(text.part(begin, end));
    begin = end + leading_space(bytes.substr(end));
  }
  return words;
}

// A negative number of `cuts` is no limit.
Values pieces_of(const Text& text, const std::string& mark, int64_t cuts, bool from_end = false) {
  if (mark.empty()) throw TemplateError("fulmen cannot cut a text at an empty one");
  Values pieces;
  size_t begin = 0;
  size_t end = text.size();
  for (; cuts != 0; --cuts) {
    const std::string_view rest = std::string_view(text.bytes()).substr(begin, end - begin);
    const size_t place = from_end ? rest.rfind(mark) : rest.find(mark);
    if (place == std::string_view::npos) break;
    const size_t after = begin + place + mark.size();
    pieces.emplace_back(from_end ? text.part(after, end) : text.part(begin, begin + place));
    (from_end ? end : begin) = from_end ? place : after;
  }
  pieces.emplace_back(text.part(begin, end));
  if (from_end) std::ranges::reverse(pieces);
  return pieces;
}

Value split_by(const Text& text, const Arguments& arguments, bool from_end) {
  const Value mark = arguments.get(0, "sep");
  const int64_t cuts = arguments.get(1, "maxsplit", int64_t{-1}).integer();
  return Value::list_of(mark.is_none() && (!from_end || cuts < 0)
                            ? words_in(text, cuts)
                            : pieces_of(text, mark.text().bytes(), cuts, from_end));
}

Value lines_in(const Text& text, const Arguments& /*arguments*/) {
  Values lines = pieces_of(text, "\n", -1);
  if (!lines.back().is_true()) lines.pop_back();
  for (Value& line : lines) line = line.text().stripped(false, true, "\r");
  return Value::list_of(std::move(lines));
}

Text joined_by(const Text& glue, const Values& pieces) {
  Text result;
  for (const Value& piece : pieces) {
    if (&piece != pieces.data()) result += glue;
    result += piece.text();
  }
  return result;
}

bool has_affix(const Text& text, const Arguments& arguments, bool at_end) {
  if (arguments.positional.size() > 1)
    throw TemplateError("fulmen lacks 'startswith' and 'endswith' from a given place");
  const Value given = arguments.get(0, "");
  return std::ranges::any_of(
      given.is<List>() ? given.items() : Values(1, given), [&](const Value& affix) {
        const std::string& bytes = affix.text().bytes();
        return at_end ? text.bytes().ends_with(bytes) : text.bytes().starts_with(bytes);
      });
}

Value without_affix(const Text& text, const Arguments& arguments, bool at_end) {
  const size_t size = has_affix(text, arguments, at_end) ? arguments.get(0, "").text().size() : 0;
  return at_end ? text.part(0, text.size() - size) : text.part(size, text.size());
}

Value found_in(const Text& text, const Arguments& arguments, bool from_end) {
  const Value rest = slice_of(text, arguments.get(1, ""), nullptr, nullptr);
  const Values pieces = pieces_of(rest.text(), arguments.get(0, "").text().bytes(), 1, from_end);
  if (pieces.size() == 1) return int64_t{-1};
  const size_t place = text.size() - rest.text().size() + pieces[0].text().size();
  return std::ssize(text.part(0, place).character_starts()) - 1;
}

Value formatted(const Text& pattern, const Arguments& arguments) {
  const std::string& bytes = pattern.bytes();
  Text result;
  size_t done = 0;
  size_t unnamed = 0;
  for (size_t open = 0; (open = bytes.find_first_of("{}", done)) != std::string::npos;) {
    const bool is_doubled = bytes[open + 1] == bytes[open];
    result += pattern.part(done, is_doubled ? open + 1 : open);
    done = is_doubled ? open + 2 : std::min(bytes.find('}', open + 1), bytes.size() - 1) + 1;
    if (is_doubled) continue;
    const std::string field = bytes.substr(open + 1, done - open - 2);
    const size_t place = field.empty()       ? unnamed++
                         : field.size() == 1 ? static_cast<size_t>(field[0] - '0')
                                             : std::string::npos;
    const Value value = arguments.get(place, field.c_str(), Macro());
    if (value.is<Macro>())
      throw TemplateError(fmt::format("fulmen cannot fill in the format '{{{}}}'", field));
    result += printed(value);
  }
  return result += pattern.part(done, bytes.size());
}

using Args = const Arguments&;
using TextMethod = Value (*)(const Text&, Args);
constexpr auto kTextMethods = std::to_array<Named<TextMethod>>({
    {"capitalize", [](const Text& t, Args) -> Value { return in_case(t, Case::capitalized); }},
    {"count",
     [](const Text& t, Args a) -> Value {
       return std::ssize(pieces_of(t, a.get(0, "").text().bytes(), -1)) - 1;
     }},
    {"endswith", [](const Text& t, Args a) -> Value { return has_affix(t, a, true); }},
    {"find", [](const Text& t, Args a) { return found_in(t, a, false); }},
    {"format", formatted},
    {"isspace",
     [](const Text& t, Args) -> Value {
       return t.size() > 0 && leading_space(t.bytes()) == t.size();
     }},
    {"join", [](const Text& t, Args a) -> Value { return joined_by(t, a.get(0, "").items()); }},
    {"lower", [](const Text& t, Args) -> Value { return in_case(t, Case::lower); }},
    {"lstrip", [](const Text& t, Args a) { return stripped_by(t, a, true, false); }},
    {"removeprefix", [](const Text& t, Args a) { return without_affix(t, a, false); }},
    {"removesuffix", [](const Text& t, Args a) { return without_affix(t, a, true); }},
    {"replace",
     [](const Text& t, Args a) -> Value {
       const int64_t count = a.get(2, "count", int64_t{-1}).integer();
       return joined_by(a.get(1, "new").text(),
                        pieces_of(t, a.get(0, "old").text().bytes(), count));
     }},
    {"rfind", [](const Text& t, Args a) { return found_in(t, a, true); }},
    {"rsplit", [](const Text& t, Args a) { return split_by(t, a, true); }},
    {"rstrip", [](const Text& t, Args a) { return stripped_by(t, a, false, true); }},
    {"split", [](const Text& t, Args a) { return split_by(t, a, false); }},
    {"splitlines", lines_in},
    {"startswith", [](const Text& t, Args a) -> Value { return has_affix(t, a, false); }},
    {"strip", [](const Text& t, Args a) { return stripped_by(t, a, true, true); }},
    {"title", [](const Text& t, Args) -> Value { return in_case(t, Case::title); }},
    {"upper", [](const Text& t, Args) -> Value { return in_case(t, Case::upper); }},
});

}  // namespace

Value call_method(const std::string& name, const Value& subject, const Arguments& arguments) {
  if (const auto found = find_named(kTextMethods, name)) return found(subject.text(), arguments);
  if (name == "get") {
    if (!subject.is_mapping()) subject.refuse("a dict");
    const Value* found = subject.as<Dict>()->find(arguments.get(0, ""));
    return found != nullptr ? *found : arguments.get(1, "");
  }
  if (name == "items" || name == "keys" || name == "values") {
    Values items;
    for (const auto& [key, value] : subject.entries()) {
      items.push_back(name == "items"  ? Value::list_of({key, value}, Value::Sequence::tuple)
                      : name == "keys" ? key
                                       : value);
    }
    return Value::list_of(std::move(items));
  }
  if (name == "cycle" && subject.is<Loop>() && !arguments.positional.empty())
    return arguments.positional[subject.as<Loop>()->index % arguments.positional.size()];
  throw TemplateError(fmt::format("fulmen lacks the method '{}'", name));
}

}  // namespace fulmen::detail::jinja
