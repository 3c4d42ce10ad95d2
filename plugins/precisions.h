#pragma once

#include <fulmen/plugins/precision_plugin.h>

namespace fulmen::detail {

/// The usual name of a precision that may be spelled otherwise: "16-mixed" for "FP16".
std::string canonical_precision(const std::string& spelling);

std::unique_ptr<PrecisionPlugin> make_precision_plugin(const std::string& spelling,
                                                       AmpOptions options);

}  // namespace fulmen::detail
