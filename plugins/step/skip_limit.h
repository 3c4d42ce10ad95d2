#pragma once

#include <fulmen/plugins/step/plugin_connector.h>

namespace fulmen::detail {

/// Throws, with advice, once `amp.max_consecutive_skips` steps in a row have been skipped.
void check_skip_limit(const ManagedModel& model, const PluginConnector& precision);

/// At the end of a fit: throws if a weight is not finite, or if all of an optimizer's steps were
/// skipped for non-finite values, or most of those after the loss scale was found. A trial run
/// may be too short to find it.
void check_result(const ManagedModel& model, const PluginConnector& precision, bool is_trial);

}  // namespace fulmen::detail
