#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// Class labels of any type as int64, in the same shape. Each must be a whole number below
/// `classes`, or the -100 that the loss ignores. `option` is the one that sets the number of
/// classes.
at::Tensor checked_labels(const at::Tensor& labels, int64_t classes, const std::string& option);

}  // namespace fulmen::detail
