#pragma once

#include <fulmen/backend/forward_scope.h>

namespace fulmen::detail {

/// Registers the kernels that the function below switches on.
void install_cuda_rules();

/// Within the scope, the CPU's autocast casts the operations that CUDA's would, and no others.
void enter_cuda_rules(ForwardScope& scope);

}  // namespace fulmen::detail
