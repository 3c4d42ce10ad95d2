#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/refusal.h>
#include <fulmen/data/text/text_data.h>
#include <fulmen/models/labels.h>

#include <span>

namespace fulmen::detail {

Labels::Labels(const Batch& batch, int64_t classes, const std::string& option) {
  const at::Tensor labels = batch.on_host("y").flatten();
  const at::Tensor whole = labels.to(at::kLong);
  if (labels.is_floating_point() && !whole.to(labels.scalar_type()).equal(labels)) {
    throw InputError(fmt::format("'y' holds the label {}. Class labels must be whole numbers.",
                                 labels.masked_select(labels.ne(whole))[0].item<double>()));
  }
  bool ignores_some = false;
  counted_ = whole.contiguous();
  for (const int64_t label : std::span(counted_.const_data_ptr<int64_t>(), counted_.numel())) {
    if (label == TextData::kIgnoredTarget) {
      ignores_some = true;
      continue;
    }
    if (label >= classes) {
      throw OptionError(option, fmt::format("allows labels from 0 to {}, but the data holds the "
                                            "label {}. Raise it, or correct the data.",
                                            classes - 1, label));
    }
    if (label < 0)
      throw InputError(fmt::format(
          "'y' holds the label {}, which is out of range. Number the classes from 0.", label));
  }
  if (ignores_some) counted_ = whole.masked_select(whole.ne(TextData::kIgnoredTarget));
  all_ = batch["y"].flatten().to(at::kLong);
}

Loss Labels::training_loss(Module& module, const at::Tensor& logits,
                           const at::Tensor& class_weights, double label_smoothing) const {
  // Under sync_batchnorm, the other ranks need this rank's backward pass, and so a finite loss.
  if (counted_.numel() == 0) return {logits.mul(0).sum(), 0};
  const at::Tensor loss = at::cross_entropy_loss(
      logits, all_,
      class_weights.defined() ? class_weights.to(logits, /*non_blocking=*/true) : class_weights,
      at::Reduction::Mean, TextData::kIgnoredTarget, label_smoothing);
  module.log("train_loss", loss, {.batch_size = counted_.numel()});
  if (!class_weights.defined()) return {loss, counted_.numel()};
  // The loss is a mean by these weights, so batches and ranks are joined by them too.
  return {loss, class_weights.index_select(0, counted_).sum().item<double>()};
}

void Labels::log_scores(Module& module, const at::Tensor& logits, const std::string& split) const {
  if (counted_.numel() == 0) return;
  const LogOptions options{.prog_bar = true, .batch_size = counted_.numel()};
  module.log(split + "_loss", at::cross_entropy_loss(logits, all_), options);
  // A row with a NaN has that for its highest score, and predicts no class.
  const auto [best, predicted] = logits.max(1);
  const at::Tensor correct = predicted.eq(all_).logical_and(best.eq(best)).sum(at::kDouble);
  module.log(split + "_acc", correct / all_.ne(TextData::kIgnoredTarget).sum(), options);
}

void check_class_count(const DataInfo& info, int64_t outputs, const std::string& option) {
  const int64_t classes = std::ssize(info.classes);
  if (classes == 0 || classes == outputs) return;
  const std::string problem =
      fmt::format("gives the model {} outputs, but the data has {} classes. Make them equal.",
                  outputs, classes);
  if (outputs < classes) throw OptionError(option, problem);
  // Spare outputs would be classes without a name, and a binary F1 would become a macro average.
  refuse_unless_saved(std::to_string(outputs), option + " " + problem);
}

}  // namespace fulmen::detail
