#pragma once

#include <fulmen/cli/arguments.h>
#include <fulmen/cli/catalog.h>

namespace fulmen::detail {

/// Builds what the config names, and runs the command with it. Returns the exit status.
int run_command(const Arguments& arguments, const Catalog& catalog);

/// Does a command that needs no config, and returns the lines to print. Nothing for any other.
std::optional<std::string> answer_without_config(const Arguments& arguments,
                                                 const Catalog& catalog);

}  // namespace fulmen::detail
