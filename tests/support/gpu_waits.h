#pragma once

#include <cstdint>

namespace fulmen::test {

/// Grows by one each time that the host waits for a GPU which then has nothing to do.
int64_t gpu_waits();

}  // namespace fulmen::test
