#pragma once

#include <fulmen/data/split.h>
#include <fulmen/data/tables/table.h>

namespace fulmen::detail {

/// A table's rows as samples, each known by its cells in `inputs`, in any order of those columns.
/// `targets` is empty, or has a label or a number for each row, and NaN for one to leave out. A row
/// is known by that too, unless its inputs are free text, which tells rows apart by itself.
Samples samples_of_table(const Table& table, const std::vector<std::string>& inputs,
                         const std::vector<double>& targets, bool are_classes);

}  // namespace fulmen::detail
