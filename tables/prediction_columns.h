#pragma once

#include <fulmen/data/data_module.h>
#include <fulmen/tables/table_writer.h>

namespace fulmen::detail {

/// A batch's predictions, which are on the CPU, as a table with a row for each of its `samples`.
/// `first` is the number of the first. Throws InputError if they make no such table.
std::vector<OutputColumn> prediction_columns(const DataModule& data, const DataInfo& info,
                                             const Batch& prediction, int64_t first,
                                             int64_t samples);

}  // namespace fulmen::detail
