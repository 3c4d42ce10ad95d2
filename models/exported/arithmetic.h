#pragma once

#include <span>
#include <string_view>

namespace fulmen::detail {

/// One of Python's operations on numbers. Sizes are exact in a double.
struct Arithmetic {
  /// 0 for any number from 1 up.
  size_t operand_count;
  double (*apply)(std::span<const double> operands);

  bool takes(size_t count) const {
    return count == operand_count || (operand_count == 0 && count > 0);
  }
};

/// By its name in Python's `operator`, `math` or `torch`, such as "floordiv". Null for any other.
const Arithmetic* arithmetic_named(std::string_view name);

}  // namespace fulmen::detail
