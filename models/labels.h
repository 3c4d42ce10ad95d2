#pragma once

#include <fulmen/trainer/module.h>

namespace fulmen::detail {

/// The class labels in a batch's 'y'. A row whose label is -100 counts for nothing: it is left out
/// of the loss, and of the weight that the batch has beside other batches and ranks.
class Labels {
 public:
  /// Refuses a label that is not a whole number below `classes`, and names `option`, which sets
  /// that number. It reads the host's copy of the batch, and so waits for no GPU.
  Labels(const Batch& batch, int64_t classes, const std::string& option);

  /// The cross entropy, which it also logs as `train_loss`. `class_weights` are on the CPU, or
  /// undefined.
  Loss training_loss(Module& module, const at::Tensor& logits, const at::Tensor& class_weights,
                     double label_smoothing = 0) const;
  /// Logs `<split>_loss` and `<split>_acc`.
  void log_scores(Module& module, const at::Tensor& logits, const std::string& split) const;

 private:
  /// One int64 for each row, on the batch's device.
  at::Tensor all_;
  /// The labels that are not -100, on the host.
  at::Tensor counted_;
};

/// Refuses a model with fewer or more outputs than the data has classes.
void check_class_count(const DataInfo& info, int64_t outputs, const std::string& option);

}  // namespace fulmen::detail
