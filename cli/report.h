#pragma once

#include <fulmen/cli/arguments.h>

namespace fulmen::detail {

/// `fulmen report`: writes the page, and returns the findings to print.
std::string write_report(const Arguments& arguments);

}  // namespace fulmen::detail
