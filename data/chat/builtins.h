#pragma once

#include <fulmen/data/chat/value.h>

#include <algorithm>
#include <array>

// What a template can call. An unknown name throws TemplateError.
namespace fulmen::detail::jinja {

struct Arguments {
  /// The argument at that place or of that name, or else `fallback`.
  Value get(size_t place, const char* name, Value fallback = nullptr) const;
  /// Without the first so many.
  Arguments after(size_t count) const;

  Values positional;
  Entries named;
};

template <class T>
using Named = std::pair<std::string_view, T>;

/// Null if the table has no such function.
template <class Function, size_t N>
Function find_named(const std::array<Named<Function>, N>& table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Named<Function>::first);
  return found != table.end() ? found->second : nullptr;
}

Value call_filter(const std::string& name, const Value& subject, const Arguments& arguments);
bool passes_test(const std::string& name, const Value& subject, const Arguments& arguments);
Value call_method(const std::string& name, const Value& subject, const Arguments& arguments);

bool is_function(const std::string& name);
Value call_function(const std::string& name, const Arguments& arguments);

}  // namespace fulmen::detail::jinja
