#pragma once

namespace fulmen::detail {

/// From here on, CPU tensors of 64 kB and more get memory that nothing smaller shares. In glibc's
/// heap, autograd's small nodes settle in the gaps that activations leave, so that the next
/// activation no longer fits: with recomputation, the heap grew to four times the tensors' size.
void install_tensor_pool();

/// Hands the pool's unused memory back to the system.
void trim_tensor_pool();

}  // namespace fulmen::detail
