#pragma once

namespace fulmen::detail {

/// Has the process keep the memory that it frees. Each step frees what the next one needs again,
/// and glibc would hand that to the system, to be faulted in and zeroed page by page.
void keep_freed_memory();
/// Hands it back after all.
void release_freed_memory();

}  // namespace fulmen::detail
