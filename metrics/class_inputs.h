#pragma once

#include <fulmen/metrics/classification.h>

namespace fulmen::detail {

/// The arguments of a classification metric, with a row for each sample.
struct ClassInputs {
  /// Throws InputError if the shapes disagree, or a label is out of range: see `checked_indices`.
  ClassInputs(const at::Tensor& given_preds, const at::Tensor& target,
              const ClassMetricOptions& options);

  /// Float32 or float64 scores, [rows, classes] or for class 1 alone [rows]. Or labels, [rows].
  at::Tensor preds;
  /// 0 in the rows that do not count.
  at::Tensor labels;
  /// False where the target is `ignore_index`. A mask, since picking rows would wait for a GPU.
  at::Tensor counts;
  /// False too where a score is NaN, since such a row predicts no class.
  at::Tensor predicts;
  int64_t classes = 2;
};

/// Makes one score of those of the classes. `support` counts each class's true samples, and
/// `is_present` says which take part in a macro average.
at::Tensor averaged(const at::Tensor& scores, const at::Tensor& support,
                    const at::Tensor& is_present, const std::string& average, int64_t pos_label);

/// As in torchmetrics, 0 where the divisor is 0.
at::Tensor safe_divide(const at::Tensor& dividend, const at::Tensor& divisor);

}  // namespace fulmen::detail
