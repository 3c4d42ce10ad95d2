#pragma once

#include <string>

namespace fulmen::detail {

/// Throws InputError for an option that would give a wrong result. A checkpoint that was trained
/// with it must stay usable, so this only warns if the run loads one whose config has `word`.
void refuse_unless_saved(const std::string& word, const std::string& problem);

}  // namespace fulmen::detail
