#pragma once

#include <string>
#include <vector>

// A list of names, such as classes, as one text of a checkpoint.
namespace fulmen::detail {

/// A JSON list.
std::string text_of_names(const std::vector<std::string>& names);
/// Throws InputError.
std::vector<std::string> names_of_text(const std::string& text);

}  // namespace fulmen::detail
