#include <fulmen/trainer/checkpoint/relocation.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kRootOption = "trainer.default_root_dir";

fs::path resolved(const fs::path& path) {
  std::error_code unreadable;
  const fs::path whole = fs::weakly_canonical(fs::absolute(path), unreadable);
  return unreadable ? path : whole.has_filename() ? whole : whole.parent_path();
}

bool lies_in(const fs::path& path, const fs::path& folder) {
  const fs::path inside = path.lexically_relative(folder);
  return !inside.empty() && *inside.begin() != "..";
}

bool is_saved_path(const std::string& name) {
  return name.starts_with("callbacks.") && name.ends_with(".path");
}

// The folder above `version_N`, for that folder itself and for those of its checkpoints.
std::optional<fs::path> root_above(const fs::path& folder) {
  fs::path below;
  for (fs::path part = folder; part.has_filename(); part = part.parent_path()) {
    if (part.filename().string().starts_with("version_") &&
        (below.empty() || below == "checkpoints"))
      return part.parent_path();
    below = part.filename();
  }
  return std::nullopt;
}

}  // namespace

Relocation::Relocation(const fs::path& file, const Settings& settings) {
  if (!settings.contains(kRootOption) || !fs::path(settings.at(kRootOption)).is_absolute()) return;
  const fs::path here = resolved(file).parent_path();
  std::vector<fs::path> folders;
  for (const auto& [name, value] : settings) {
    if (name.ends_with(".dirpath") && value.starts_with('/')) folders.push_back(resolved(value));
  }
  if (std::ranges::count(folders, here) > 0) return;
  if (const std::optional<fs::path> root = root_above(here)) {
    const fs::path saved_root = resolved(settings.at(kRootOption));
    has_moved_ = *root != saved_root;
    if (has_moved_) map(saved_root, *root);
    return;
  }
  has_moved_ = std::ranges::none_of(folders, [&](const auto& own) { return lies_in(here, own); });
  for (const fs::path& folder : folders) {
    if (has_moved_ && folder.filename() == here.filename()) map(folder, here);
  }
  // A run folder that was renamed is still under its root.
  if (from_.empty() && lies_in(here, resolved(settings.at(kRootOption)))) has_moved_ = false;
}

Relocation Relocation::of_checkpoint(const fs::path& file, const State& checkpoint) {
  Settings settings = checkpoint.part("settings").texts();
  if (checkpoint.contains(kRootKey)) settings[kRootOption] = checkpoint.text(kRootKey);
  // Callbacks that C++ has built are not among the settings.
  for (const auto& [name, text] : checkpoint.texts()) {
    if (is_saved_path(name)) settings[name + ".dirpath"] = fs::path(text).parent_path();
  }
  return {file, settings};
}

// A project moves as a whole, so what the two paths end in alike has moved along.
void Relocation::map(fs::path from, fs::path to) {
  while (from.has_filename() && from.filename() == to.filename()) {
    from = from.parent_path();
    to = to.parent_path();
  }
  from_ = std::move(from);
  to_ = std::move(to);
}

std::optional<fs::path> Relocation::counterpart(const fs::path& path) const {
  if (from_.empty() || !path.is_absolute() || !lies_in(resolved(path), from_)) return std::nullopt;
  return resolved(to_ / resolved(path).lexically_relative(from_));
}

void Relocation::apply_to(State& checkpoint) const {
  for (const auto& [name, text] : checkpoint.texts()) {
    if (!has_moved_ || !is_saved_path(name)) continue;
    std::error_code absent;
    const std::optional<fs::path> now = counterpart(text);
    if (now && (fs::exists(*now, absent) || !fs::exists(text, absent))) {
      checkpoint.set_text(name, *now);
    } else {
      checkpoint.set_text(name.substr(0, name.rfind('.')) + ".checksum", "left behind");
    }
  }
}

}  // namespace fulmen::detail
