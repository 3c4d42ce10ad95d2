#pragma once

#include <fulmen/cli/arguments.h>

namespace fulmen::detail {

/// The value of `kConfigFilesSetting` for this command line.
std::string config_files_of(const Arguments& arguments);

/// The command line's `default_root_dir`.
std::filesystem::path root_of(const Node& config);

/// The run folders in which 'last' and 'best' look, newest first. Several configs may share a root,
/// so these are the runs most like this command: of the same config files, and then of the same
/// classes and data. One that differs in both is never among them. None if `ckpt_path` is
/// neither word.
std::vector<std::filesystem::path> own_runs(const Arguments& arguments);

}  // namespace fulmen::detail
