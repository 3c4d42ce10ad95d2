#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace fulmen {

/// Gets a folder ready for checkpoints: creates it, and removes what killed writes have left in it.
/// Throws InputError unless it can be written to. Call it in `setup`, to fail before training.
void prepare_folder(const std::filesystem::path& folder);

namespace detail {

/// "" if the path exists, or else the end of a message that starts with "option 'x' ".
std::string problem_if_missing(const std::filesystem::path& path);
/// Throws an OptionError unless the path exists. Use it for a file that only some commands need.
void require_existing(const std::filesystem::path& path, const std::string& option);

/// The file's bytes, or its first `limit`. Throws InputError when it cannot be read.
std::string read_file(const std::filesystem::path& path, size_t limit = std::string::npos);

/// Writes the parts end to end. Whatever happens, `path` holds the old file or the new one, whole.
void write_file_atomically(const std::filesystem::path& path,
                           const std::vector<std::string_view>& parts);

/// For `a/b.c`, the first of `a/b-1.c`, `a/b-2.c`, ... that does not exist.
std::filesystem::path free_name_beside(const std::filesystem::path& path);

/// Removes the temporary files that killed processes have left in a folder or below it. Those of
/// writes that are under way stay.
void remove_abandoned_files(const std::filesystem::path& folder, bool below);

/// Throws InputError when the folder cannot be made.
void create_folder(const std::filesystem::path& folder);
/// The same, in a folder that is there; false if the name is taken.
bool create_new_folder(const std::filesystem::path& folder);

}  // namespace detail
}  // namespace fulmen
