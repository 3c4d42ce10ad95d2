#pragma once

#include <fulmen/data/tables/table.h>

namespace fulmen::detail {

/// The classes that a target's column holds, sorted, or none if it holds real numbers. Where that
/// is not clear, it throws an InputError that names the option which settles it.
std::vector<std::string> classes_of_target(const Table& table, size_t column,
                                           const TargetOptions& options);

}  // namespace fulmen::detail
