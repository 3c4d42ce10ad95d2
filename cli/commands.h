#pragma once

#include <fulmen/cli/arguments.h>
#include <fulmen/cli/catalog.h>

namespace fulmen::detail {

/// Builds what the config names, and fits, validates, tests or predicts with it.
void run_command(const Arguments& arguments, const Catalog& catalog);

}  // namespace fulmen::detail
