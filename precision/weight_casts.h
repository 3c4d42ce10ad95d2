#pragma once

#include <fulmen/backend/forward_scope.h>

namespace fulmen::detail {

/// Registers the kernels that the function below switches on.
void install_weight_casts();

/// Within the scope, autocast casts a linear layer's weight once, however often it is used, and
/// again after anything has written to it.
void enter_weight_casts(ForwardScope& scope);

/// For code that is about to write weights through pointers that it has kept.
void forget_weight_casts();

}  // namespace fulmen::detail
