#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace fulmen::detail {

/// Changes an operator's operands so that a GPU takes and refuses what a CPU does.
///
/// An index that is out of range would end the process, and name no cause; it gives the CPU's error
/// at the next read instead. And cuDNN has no backward pass for a recurrent layer in eval mode.
void adapt_to_gpu(const c10::FunctionSchema& schema, torch::jit::Stack& operands);

}  // namespace fulmen::detail
