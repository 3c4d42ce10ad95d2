#pragma once

#include <fulmen/cli/comparison.h>
#include <fulmen/cli/config.h>

namespace fulmen::detail {

/// Takes the options of `fulmen compare` out of the top level of a config.
CompareOptions take_compare_options(Node& tree);

/// Trains the config in each precision, and prints and saves how they differ. Returns the exit
/// status: 1 if one is worse than the first.
int compare(const Config& config, const CompareOptions& options);

}  // namespace fulmen::detail
