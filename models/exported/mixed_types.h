#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/stack.h>

namespace fulmen::detail {

/// A trace records `to(x.dtype)` as `to(float32)`, and `finfo(x.dtype).min` as a number. So once a
/// precision has changed the weights, an operator may get types that it does not take together.
/// This gives its floating-point operands one type, and brings its numbers into that type's range.
/// The type is that of an operand that it writes to, or else `weight_type`, if an operand has it.
/// Returns whether anything has changed.
bool unify_types(const c10::FunctionSchema& schema, torch::jit::Stack& operands,
                 at::ScalarType weight_type);

}  // namespace fulmen::detail
