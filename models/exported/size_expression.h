#pragma once

#include <map>
#include <optional>
#include <string>

namespace fulmen::detail {

using Sizes = std::map<std::string, double, std::less<>>;

/// The value of a formula over sizes, in either notation that an archive has:
///
///     Mul(Integer(2), Symbol('s7', integer=True))
///     L['x'].size()[1] % 8 == 0
///
/// `sizes` has "s7", or "L['x'].size()[1]". Nothing, if the text holds anything else.
std::optional<double> value_of_expression(std::string_view text, const Sizes& sizes);

}  // namespace fulmen::detail
