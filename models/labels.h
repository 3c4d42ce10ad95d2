#pragma once

#include <fulmen/data/text/text_data.h>

namespace fulmen::detail {

/// The label that LibTorch's losses ignore by default.
constexpr int64_t kIgnoredLabel = TextData::kIgnoredTarget;

/// The class labels in 'y', of any type, as a row of int64. Each must be a whole number below
/// `classes`, or that one. `option` is the one that sets the number of
/// classes.
at::Tensor checked_labels(const Batch& batch, int64_t classes, const std::string& option);

/// Refuses a model with fewer or more outputs than the data has classes.
void check_class_count(const DataInfo& info, int64_t outputs, const std::string& option);

/// The share of the rows whose highest score is at their label, of those that are not ignored.
at::Tensor accuracy(const at::Tensor& scores, const at::Tensor& labels);

}  // namespace fulmen::detail
