#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/refusal.h>
#include <fulmen/models/labels.h>

#include <span>

namespace fulmen::detail {

at::Tensor checked_labels(const Batch& batch, int64_t classes, const std::string& option) {
  const at::Tensor labels = batch.on_host("y").flatten();
  const at::Tensor whole = labels.to(at::kLong);
  if (labels.is_floating_point() && !whole.to(labels.scalar_type()).equal(labels)) {
    throw InputError(fmt::format("'y' holds the label {}. Class labels must be whole numbers.",
                                 labels.masked_select(labels.ne(whole))[0].item<double>()));
  }
  const at::Tensor flat = whole.contiguous();
  for (const int64_t label : std::span(flat.const_data_ptr<int64_t>(), flat.numel())) {
    if (label >= classes) {
      throw OptionError(option, fmt::format("allows labels from 0 to {}, but the data holds the "
                                            "label {}. Raise it, or correct the data.",
                                            classes - 1, label));
    }
    if (label < 0 && label != kIgnoredLabel)
      throw InputError(fmt::format(
          "'y' holds the label {}, which is out of range. Number the classes from 0.", label));
  }
  return batch["y"].flatten().to(at::kLong);
}

void check_class_count(const DataInfo& info, int64_t outputs, const std::string& option) {
  const int64_t classes = std::ssize(info.classes);
  if (classes == 0 || classes == outputs) return;
  const std::string problem =
      fmt::format("gives the model {} outputs, but the data has {} classes. Make them equal.",
                  outputs, classes);
  if (outputs < classes) throw OptionError(option, problem);
  // The others would be classes without a name, and F1 of two classes would become a mean.
  refuse_unless_saved(std::to_string(outputs), option + " " + problem);
}

at::Tensor accuracy(const at::Tensor& scores, const at::Tensor& labels) {
  const at::Tensor flat = labels.flatten().to(at::kLong);
  // A row with a NaN has that for its highest score, and predicts no class.
  const auto [best, predicted] = scores.max(1);
  return predicted.eq(flat).logical_and(best.eq(best)).sum(at::kDouble) /
         flat.ne(kIgnoredLabel).sum().clamp_min(1);
}

}  // namespace fulmen::detail
