#pragma once

#include <fulmen/core/state.h>

namespace fulmen::detail {

/// Adds to one rank's training state what an earlier release did not write, so that the code which
/// resumes from it knows only today's entries.
void migrate(State& checkpoint);

}  // namespace fulmen::detail
