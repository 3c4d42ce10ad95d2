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

/// Creates the folder that a logger with Lightning's options writes to: `save_dir/name/version`,
/// where `version` is a number, a name, or else the next number. Without `save_dir` it is
/// `run_dir`.
std::filesystem::path logger_folder(const std::string& logger,
                                    const std::optional<std::filesystem::path>& save_dir,
                                    const std::string& name,
                                    const std::optional<std::string>& version,
                                    const std::filesystem::path& run_dir);

}  // namespace fulmen::detail
