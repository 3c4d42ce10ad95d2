#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace fulmen::detail {

/// The `version_N` folders under `root`, highest N first.
std::vector<std::filesystem::path> version_folders(const std::filesystem::path& root);

/// Creates the next `version_N` under `root`. Processes that race get different folders.
std::filesystem::path create_version_folder(const std::filesystem::path& root);

/// Creates the folder of a Lightning logger's `version`: a number, a name, or else the next number.
std::filesystem::path create_version_folder(const std::filesystem::path& root,
                                            const std::optional<std::string>& version);

}  // namespace fulmen::detail
