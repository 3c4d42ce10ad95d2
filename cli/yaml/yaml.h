#pragma once

#include <fulmen/core/node.h>

namespace fulmen::detail {

/// Reads a config. Anchors and merge keys are resolved; each value knows its line. `source` gives
/// the name that messages use, and the folder that relative paths start from. Throws InputError.
Node parse_config(const std::string& text, const Location& source);
Node read_config(const std::filesystem::path& path);
/// The same for a file that holds one section, which may be a list.
Node read_yaml(const std::filesystem::path& path);

/// Reads a value typed on the command line: YAML if it is a list, a map, quoted or null, and
/// otherwise the text as it stands.
Node parse_value(const std::string& text, const Location& where);

std::string to_yaml(const Node& node);

}  // namespace fulmen::detail
