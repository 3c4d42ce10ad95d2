#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fulmen::detail {

/// Where a value was typed.
struct Location {
  /// "run.yaml:7:3" or "command line"; empty for a value set in C++.
  std::string label;
  /// What a relative path typed here is relative to.
  std::filesystem::path folder;

  static constexpr const char* kCommandLine = "command line";
  static Location command_line() { return {kCommandLine, std::filesystem::current_path()}; }
  bool is_command_line() const { return label == kCommandLine; }

  [[noreturn]] void fail(std::string_view problem) const;
};

/// A config as a tree of text. It keeps yaml-cpp out of the headers that users include.
struct Node {
  enum class Kind : uint8_t { null, scalar, list, map };

  Kind kind = Kind::null;
  std::string text;
  /// The scalar is a string even if it looks like a number or like null.
  bool is_string = false;
  /// The items of a list, or the entries of a map.
  std::vector<Node> children;
  Location where;

  // Set in a map's entries.
  std::string key;
  Location key_where;
  /// The entry was typed for a class that a later value has replaced.
  bool for_replaced_class = false;
  /// Why a `${...}` in the text was left as it is, as the end of "option 'x' ...".
  std::string unresolved;
  /// That `${...}` may have been meant as text.
  bool may_be_text = false;
  /// If the environment gave part of the text: the text to save, with `${oc.env:NAME}` for it.
  std::string reference;

  static Node scalar(std::string text, Location where = {});
  static Node string(std::string text, Location where = {});
  static Node list(Location where = {});
  static Node map(Location where = {});

  bool is_null() const { return kind == Kind::null; }
  bool is_scalar() const { return kind == Kind::scalar; }
  bool is_list() const { return kind == Kind::list; }
  bool is_map() const { return kind == Kind::map; }

  const Node* find(std::string_view name) const;
  Node* find(std::string_view name);
  /// Adds or replaces a map's entry.
  Node& set(std::string name, Node value);
  /// One line of flow style, for messages.
  std::string brief() const;

  /// The scalar as people type it: 1e-3, 1_000, 010 (ten), .inf.
  std::optional<double> as_number() const;
  std::optional<int64_t> as_integer() const;
  std::optional<bool> as_boolean() const;
};

}  // namespace fulmen::detail
