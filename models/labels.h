#pragma once

#include <fulmen/data/batch.h>

namespace fulmen::detail {

/// The class labels in 'y', of any type, as a row of int64. Each must be a whole number below
/// `classes`, or the -100 that the loss ignores. `option` is the one that sets the number of
/// classes.
at::Tensor checked_labels(const Batch& batch, int64_t classes, const std::string& option);

}  // namespace fulmen::detail
