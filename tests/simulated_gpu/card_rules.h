#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace fulmen::simulated {

/// The name that an operator's overloads and its form in place share, such as "add".
std::string base_name(const c10::OperatorHandle& op);
bool is_among(std::string_view name, std::initializer_list<std::string_view> names);

/// What a card refuses or waits for in one operator, and a CPU does not.
/// `tests/backend/device/card_rules_test.cpp` holds both this and a real card to each rule.
class CardRules {
 public:
  using Arguments = c10::ArrayRef<c10::IValue>;

  explicit CardRules(const c10::OperatorHandle& op);

  /// Throws for a call that a card refuses, and counts a wait. Returns the GPU that it runs on.
  c10::Device apply(Arguments arguments) const;
  /// Whether a card would meet the CPU's error only inside the kernel, which ends the process.
  bool is_device_assertion(const c10::Error& error) const;

 private:
  c10::Device common_device(Arguments arguments) const;
  void check_types(Arguments arguments) const;
  void check_fused_optimizer(Arguments arguments) const;
  void check_determinism(Arguments arguments) const;
  bool waits(Arguments arguments) const;

  const c10::FunctionSchema* schema_;
  std::string name_;
  /// A CPU's tensor without dimensions is passed to the kernel by value.
  bool takes_cpu_scalars_;
  bool takes_indices_;
};

}  // namespace fulmen::simulated
