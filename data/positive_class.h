#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace fulmen::detail {

/// Which of two classes is the one to be found: "yes" and its like, or else the first if the second
/// has twice its samples. `counts` are those samples. Tells the user if it is not the second.
int64_t positive_class_of(const std::vector<std::string>& classes,
                          const std::vector<double>& counts);

}  // namespace fulmen::detail
