#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace fulmen::detail {

/// Throws InputError when the file cannot be read.
std::string read_file(const std::filesystem::path& path);

/// Writes the parts end to end. Whatever happens, `path` holds the old file or the new one, whole.
void write_file_atomically(const std::filesystem::path& path,
                           const std::vector<std::string_view>& parts);

/// Throws InputError when the folder cannot be made.
void create_folder(const std::filesystem::path& folder);

/// The `version_N` folders under `root`, highest N first.
std::vector<std::filesystem::path> version_folders(const std::filesystem::path& root);

/// Creates the next `version_N` under `root`. Processes that race get different folders.
std::filesystem::path create_version_folder(const std::filesystem::path& root);

}  // namespace fulmen::detail
