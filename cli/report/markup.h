#pragma once

#include <string>
#include <string_view>

namespace fulmen::detail {

/// Any bytes as text for HTML or SVG, in an element or in a quoted attribute.
std::string escaped(std::string_view text);

/// A share from 0 to 1. It reads 0% or 100% only if it is exactly that.
std::string percent(double share);

}  // namespace fulmen::detail
