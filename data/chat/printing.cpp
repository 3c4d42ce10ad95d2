#include <fmt/format.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/chat/printing.h>

#include <algorithm>
#include <unicode/uchar.h>

namespace fulmen::detail::jinja {
namespace {

// Empty for a character that stands for itself.
std::string escape_for_json(uint32_t code, bool ensures_ascii) {
  if (code == '\b' || code == '\f') return code == '\b' ? "\\b" : "\\f";
  if (code >= 0x20 && (code < 0x7F || !ensures_ascii)) return {};
  if (code < 0x10000) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (code >> 10U), 0xDC00 + (code & 0x3FFU));
}

std::string escape_for_python(uint32_t code) {
  if (code == ' ' || (U_GET_GC_MASK(static_cast<UChar32>(code)) & (U_GC_C_MASK | U_GC_Z_MASK)) == 0)
    return {};
  if (code < 0x100) return fmt::format("\\x{:02x}", code);
  return code < 0x10000 ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

// Writes JSON, or else Python's `repr`.
class Printer {
 public:
  explicit Printer(const JsonStyle* json) : json_(json) {}

  void write(const Value& value) {
    if (const auto* text = value.as<Text>()) {
      write_text(*text);
    } else if (const auto* list = value.as<List>()) {
      write_list(*list);
    } else if (value.is_mapping()) {
      write_dict(value.entries());
    } else {
      out += scalar(value);
    }
  }

  Text out;

 private:
  std::string scalar(const Value& value) const {
    if (value.is_none()) return json_ != nullptr ? "null" : "None";
    if (value.is<bool>() && json_ != nullptr) return value.is_true() ? "true" : "false";
    if (value.is<bool>()) return value.is_true() ? "True" : "False";
    if (value.is_integer()) return std::to_string(value.integer());
    if (value.is<Undefined>() && json_ == nullptr) return "Undefined";
    if (!value.is_number()) value.refuse("something to print");
    const std::string digits = fmt::format("{}", value.number());
    return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
  }

  void write_text(const Text& text) {
    std::string_view rest = text.bytes();
    const auto has = [&](char quote) { return rest.find(quote) != std::string_view::npos; };
    const char quote = json_ != nullptr || (has('\'') && !has('"')) ? '"' : '\'';
    const std::string plain = {quote, '\\', '\n', '\r', '\t'};
    const std::string letters = {quote, '\\', 'n', 'r', 't'};
    std::string quoted(1, quote);
    while (!rest.empty()) {
      const auto [code, length] = first_character(rest);
      const std::string_view character = rest.substr(0, std::max<size_t>(length, 1));
      const size_t place = plain.find(rest.front());
      const std::string escape = place != std::string::npos ? std::string{'\\', letters[place]}
                                 : json_ != nullptr ? escape_for_json(code, json_->ensures_ascii)
                                                    : escape_for_python(code);
      quoted += escape.empty() ? character : escape;
      rest.remove_prefix(character.size());
    }
    out += text.rewritten(quoted + quote);
  }

  void write_list(const List& list) {
    const bool is_tuple = json_ == nullptr && list.kind == Value::Sequence::tuple;
    out += is_tuple ? "(" : "[";
    write_each(list.items, [&](const Value& item) { write(item); });
    out += !is_tuple ? "]" : list.items.size() == 1 ? ",)" : ")";
  }

  void write_dict(Entries entries) {
    if (json_ != nullptr && json_->sorts_keys)
      std::ranges::stable_sort(entries, std::less(), &Entries::value_type::first);
    out += "{";
    write_each(entries, [&](const auto& entry) {
      const Value& key = entry.first;
      write(json_ != nullptr && !key.is<Text>() ? Value(scalar(key)) : key);
      out += json_ != nullptr ? json_->after_key : ": ";
      write(entry.second);
    });
    out += "}";
  }

  void write_each(const auto& items, const auto& write_item) {
    ++level_;
    for (const auto& item : items) {
      if (&item != items.data()) out += json_ != nullptr ? json_->after_item : ", ";
      break_line();
      write_item(item);
    }
    --level_;
    if (!items.empty()) break_line();
  }

  void break_line() {
    if (json_ == nullptr || !json_->indent) return;
    out += "\n";
    for (int64_t step = 0; step < level_; ++step) out += *json_->indent;
  }

  const JsonStyle* json_;
  int64_t level_ = 0;
};

}  // namespace

Text printed(const Value& value) {
  if (value.is<Text>()) return value.text();
  Printer printer(nullptr);
  if (!value.is<Undefined>()) printer.write(value);
  return std::move(printer.out);
}

Text as_json(const Value& value, const JsonStyle& style) {
  Printer printer(&style);
  printer.write(value);
  return std::move(printer.out);
}

}  // namespace fulmen::detail::jinja
