#pragma once

#include <filesystem>
#include <string>

namespace fulmen::detail {

/// Writes a small project into the folder, and returns the lines that say how to build and train
/// it. Throws InputError, and writes nothing, if one of its files is there already.
std::string init_project(const std::filesystem::path& folder);

}  // namespace fulmen::detail
