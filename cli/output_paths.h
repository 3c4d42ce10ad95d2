#pragma once

#include <fulmen/cli/config.h>

// The options that name where a run writes, and how to keep a run out of another's folders.
namespace fulmen::detail {

/// Whether `config`, which was read from `file`, is the `config.yaml` that a run wrote into its
/// folder.
bool is_saved_by_run(const Node& config, const std::filesystem::path& file);

/// For a config that a run has saved in `file`, or in a checkpoint there. If the file has been
/// moved since, its paths follow it, and nothing is written to the old places.
void follow_moved_file(Node& saved, const std::filesystem::path& file);

/// Has the callbacks and loggers write under `default_root_dir`, wherever they were told to.
void confine_outputs(Config& config);

}  // namespace fulmen::detail
