#pragma once

#include <fulmen/data/batch.h>

namespace fulmen::detail {

/// Lays the rows of a causal model's batch end to end, as "input_ids", "position_ids" and "labels".
/// A row ends at its last label, since no later token can change the loss. The packed rows are at
/// most about `width` long, unless one row is longer. All tensors are on the CPU, and `mask` may be
/// undefined. Empty if that saves nothing, or if the mask hides a token before a label.
Batch packed_rows(const at::Tensor& ids, const at::Tensor& labels, const at::Tensor& mask,
                  int64_t width);

}  // namespace fulmen::detail
