#pragma once

#include <fulmen/cli/arguments.h>
#include <fulmen/cli/config.h>

// From a command line, or a host's file and overrides, to its Config.
namespace fulmen::detail {

/// The arguments of `command` with these options, each a name and a value.
Arguments arguments_for(const std::string& command,
                        const std::vector<std::pair<std::string, std::string>>& options);

std::shared_ptr<const ConfigFacts> facts_of(const Arguments& arguments, const Catalog& catalog);

/// Fills in the given config from the checkpoint's. If no model is given, the whole saved config is
/// the base. If no seed is given, the saved one is used, so that a random split is repeated.
Node completed_from_checkpoint(Node given, const std::vector<std::filesystem::path>& run_dirs);

/// `run_dirs` are the command's `own_runs`.
Config config_of(const Node& tree, const Catalog& catalog, const Arguments& arguments,
                 const std::vector<std::filesystem::path>& run_dirs);

}  // namespace fulmen::detail
