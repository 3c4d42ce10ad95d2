#pragma once

#include <fulmen/plugins/step/step.h>

namespace fulmen::detail {

/// Throws, with advice, once `amp.max_consecutive_skips` steps in a row have been skipped.
void check_skip_limit(const Step& step);

/// At the end of a fit: throws if a weight is not finite, or if all of an optimizer's steps were
/// skipped for non-finite values, or most of those after the loss scale was found. A trial run
/// may be too short to find it.
void check_result(const Step& step, bool is_trial);

}  // namespace fulmen::detail
