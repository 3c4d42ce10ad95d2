#pragma once

#include <fulmen/plugins/step.h>

namespace fulmen::detail {

/// Throws, with advice, once `amp.max_consecutive_skips` steps in a row have been skipped.
void check_skip_limit(const Step& step);

}  // namespace fulmen::detail
