#pragma once

#include <fulmen/data/chat/text.h>

namespace fulmen::detail::jinja {

struct Token {
  enum class Kind : uint8_t {
    /// What stands between tags.
    data,
    name,
    string,
    number,
    /// An operator, a bracket, or the start or end of a tag: "{{", "}}", "{%" or "%}".
    symbol,
    end,
  };

  Kind kind;
  std::string text;
  int64_t line;
};

/// Drops comments, and white space as `trim_blocks` and `lstrip_blocks` do. Lines end in "\n".
std::vector<Token> tokens_of(std::string_view source);

[[noreturn]] void refuse_at(int64_t line, std::string_view problem);

}  // namespace fulmen::detail::jinja
