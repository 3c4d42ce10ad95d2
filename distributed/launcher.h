#pragma once

#include <cstdint>

namespace fulmen::detail {

/// Runs this program again, with the same arguments, as a job of `workers` on this machine. Passes
/// signals on, ends them all when one fails, and returns the job's exit status once none is left.
int launch_workers(int64_t workers);

}  // namespace fulmen::detail
