#pragma once

#include <fulmen/cli/config.h>
#include <fulmen/cli/judgement.h>

namespace fulmen::detail {

/// Trains the config in each precision, and prints and saves how they differ. Returns the exit
/// status: 1 if one is worse than the first.
int compare(const Config& config, const CompareOptions& options);

}  // namespace fulmen::detail
