#pragma once

#include <functional>
#include <string>

namespace fulmen::detail {

/// Throws InputError for an option that would give a wrong result. A checkpoint that was trained
/// with it must stay usable, so this only warns if the run loads one whose config has `word`.
void refuse_unless_saved(const std::string& word, const std::string& problem);

/// Says whether that config has a word as a value or a class. It is empty outside a command.
std::function<bool(const std::string&)>& saved_config_has();

}  // namespace fulmen::detail
