#pragma once

// For source files only: nlohmann_json is not asked of users.
#include <nlohmann/json.hpp>

#include <filesystem>
#include <functional>

namespace fulmen::detail {

using Json = nlohmann::json;

/// Parses the file for `use`. What is not JSON, or not what `use` takes it for, becomes an
/// InputError that names the file.
void with_json_file(const std::filesystem::path& path, const std::function<void(const Json&)>& use);

}  // namespace fulmen::detail
