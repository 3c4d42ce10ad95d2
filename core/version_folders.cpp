#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/node.h>
#include <fulmen/core/version_folders.h>

#include <charconv>
#include <functional>
#include <map>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kVersionPrefix = "version_";

std::map<int64_t, fs::path, std::greater<>> versions_by_number(const fs::path& root) {
  std::map<int64_t, fs::path, std::greater<>> found;
  std::error_code absent;
  for (const auto& entry : fs::directory_iterator(root, absent)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kVersionPrefix)) continue;
    int32_t number = 0;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kVersionPrefix.size(), end, number);
    if (parsed.ec == std::errc() && parsed.ptr == end && number >= 0) found[number] = entry.path();
  }
  return found;
}

}  // namespace

std::vector<fs::path> version_folders(const fs::path& root) {
  std::vector<fs::path> folders;
  for (const auto& [number, folder] : versions_by_number(root)) folders.push_back(folder);
  return folders;
}

fs::path logger_folder(const std::string& logger, const std::optional<fs::path>& save_dir,
                       const std::string& name, const std::optional<std::string>& version,
                       const fs::path& run_dir) {
  if (!save_dir) {
    if (version || name != "lightning_logs")
      warn(logger + "'s name and version have no effect without save_dir.");
    return run_dir;
  }
  const fs::path root = *save_dir / name;
  if (!version) return create_version_folder(root);
  const bool is_number = Node::scalar(*version).as_integer().has_value();
  fs::path folder = root / fmt::format("{}{}", is_number ? kVersionPrefix : "", *version);
  create_folder(folder);
  return folder;
}

fs::path create_version_folder(const fs::path& root) {
  create_folder(root);
  const auto existing = versions_by_number(root);
  for (int64_t number = existing.empty() ? 0 : existing.begin()->first + 1;; ++number) {
    fs::path folder = root / fmt::format("{}{}", kVersionPrefix, number);
    if (create_new_folder(folder)) return folder;
  }
}

}  // namespace fulmen::detail
