#pragma once

#include <fulmen/core/state.h>
#include <fulmen/trainer/settings.h>

#include <filesystem>

namespace fulmen::detail {

/// Tells where the paths in a checkpoint or a saved config lead now that the file may have been
/// moved or copied. A run that went on with the old ones would write into the original.
class Relocation {
 public:
  /// `settings` are those that `file` holds. Each of them that is a folder to save in counts as a
  /// place where it may have been written.
  Relocation(const std::filesystem::path& file, const Settings& settings);
  /// The same for a checkpoint's text entries.
  static Relocation of_checkpoint(const std::filesystem::path& file, const State& checkpoint);

  bool has_moved() const { return has_moved_; }
  /// The path's counterpart, if it lay in the folder that was moved along with the file.
  std::optional<std::filesystem::path> counterpart(const std::filesystem::path& path) const;
  /// Points the entries named `*.path`, in which savers list their files, at the counterparts.
  /// A file that was left behind gets a `*.checksum` that cannot match, so that it is never
  /// removed.
  void apply_to(State& checkpoint) const;

 private:
  void map(std::filesystem::path from, std::filesystem::path to);

  bool has_moved_ = false;
  std::filesystem::path from_;
  std::filesystem::path to_;
};

/// The text entry of a checkpoint that holds `default_root_dir` as an absolute path.
constexpr const char* kRootKey = "root";

}  // namespace fulmen::detail
