#pragma once

#include <fulmen/cli/report/run_log.h>

namespace fulmen::detail {

/// What looks wrong with a run, and what to try, in plain text. docs/watching.md has the rules.
std::vector<std::string> findings_of(const RunLog& run);

}  // namespace fulmen::detail
