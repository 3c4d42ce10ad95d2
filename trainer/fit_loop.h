#pragma once

namespace fulmen::detail {

class Run;

/// The body of Trainer::fit.
void fit(Run& run);

}  // namespace fulmen::detail
