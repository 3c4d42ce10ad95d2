#pragma once

#include <fulmen/plugins/precision_plugin.h>

namespace fulmen::detail {

std::vector<PrecisionPolicy> all_policies();

/// The policy of a precision in any of its spellings, under its usual name. Throws OptionError.
PrecisionPolicy policy_of(const std::string& spelling);

std::unique_ptr<PrecisionPlugin> make_precision_plugin(const std::string& spelling,
                                                       const AmpOptions& options);

}  // namespace fulmen::detail
