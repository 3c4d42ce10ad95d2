#pragma once

#include <fulmen/data/chat/value.h>

namespace fulmen::detail::jinja {

/// The arguments of Python's `json.dumps`.
struct JsonStyle {
  bool ensures_ascii = false;
  std::optional<std::string> indent;
  std::string after_item = ", ";
  std::string after_key = ": ";
  bool sorts_keys = false;
};

/// Python's `str`. What is undefined is empty.
Text printed(const Value& value);
Text as_json(const Value& value, const JsonStyle& style);

}  // namespace fulmen::detail::jinja
