#pragma once

#include <fulmen/cli/report/run_log.h>

namespace fulmen::detail {

/// One HTML page on the runs, which needs no other file and runs no script.
std::string report_page(const std::vector<RunLog>& runs);
/// Whether a file that starts so is such a page.
bool is_report_page(std::string_view start);

}  // namespace fulmen::detail
