#pragma once

#include <fulmen/backend/interception.h>
#include <fulmen/precision/master_weights.h>

// The types in which an intercepted operation computes.
namespace fulmen::detail {

struct TypeRules {
  /// The type of the weights, if they are cast to 16 bits. Such a model runs without autocast, so
  /// these rules do the like: losses compute in float32, and a layer converts a float32 input.
  std::optional<at::ScalarType> narrow;
  /// Some layers give float32 results, which the model's code does not expect.
  bool has_float32_layers = false;
};

void compute_by_rules(const Operation& operation, Operands& operands, Compute compute,
                      const TypeRules& rules);
/// Without autocast, and with 16-bit operands converted.
void compute_in_float32(const Operation& operation, Operands& operands, Compute compute);

/// So that the operation can be tried without changing any tensor.
void copy_what_is_written(const Operation& operation, Operands& operands);
/// Replaces the 16-bit parameters among the operands by their masters, where those are whole.
void take_masters(Operands& operands, const MasterWeights& masters);

/// For code that meets a model's mixed types outside its forward pass.
struct FixedTypes : Interceptor {
  void run(const Operation& operation, Operands& operands, Compute compute) override {
    if (in_float32) return compute_in_float32(operation, operands, compute);
    compute_by_rules(operation, operands, compute, rules);
  }

  TypeRules rules;
  bool in_float32 = false;
};

/// Calls `visit` with each floating-point tensor, in lists too.
void for_each_float(const Operands& operands, const auto& visit) {
  const auto visit_value = [&](const c10::IValue& value) {
    if (value.isTensor() && value.toTensor().defined() && value.toTensor().is_floating_point())
      visit(value.toTensor());
  };
  for (const c10::IValue& operand : operands) {
    if (operand.isList()) {
      std::ranges::for_each(operand.toListRef(), visit_value);
    } else {
      visit_value(operand);
    }
  }
}

}  // namespace fulmen::detail
