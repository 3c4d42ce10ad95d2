#pragma once

#include <fulmen/cli/config.h>

namespace fulmen::detail {

/// Sets what `options` has for a config's optimizer: its groups, and the function that builds it.
void use_optimizer(RunOptions& options, const OptimizerChoice& optimizer,
                   const std::vector<GroupChoice>& groups);

}  // namespace fulmen::detail
