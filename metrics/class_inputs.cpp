#include <ATen/TensorOperators.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/backend/device/index_check.h>
#include <fulmen/core/schema.h>
#include <fulmen/metrics/class_inputs.h>

namespace fulmen {

void ClassMetricOptions::describe(Schema& schema) {
  schema.field("average", average, "How the classes' scores become one")
      .one_of({"binary", "micro", "macro", "weighted", "none"});
  schema.field("top_k", top_k, "A label among this many highest scores is right").min(1);
  schema.field("threshold", threshold, "The probability above which a lone score means class 1")
      .min(0)
      .max(1);
  schema.field("num_classes", num_classes, "For predictions that are labels").min(2);
  schema.field("pos_label", pos_label, "Of two classes, the one that is scored").min(0).max(1);
}

namespace detail {
namespace {

at::Tensor labels_among(const at::Tensor& given, const at::Tensor& counts, int64_t classes) {
  return checked_indices(given, classes, counts.logical_not(), [classes](double label) {
    throw InputError(fmt::format(
        "a metric got the label {}, and its classes are 0 to {}. Pass a score for each class, or "
        "set num_classes.",
        label, classes - 1));
  });
}

}  // namespace

ClassInputs::ClassInputs(const at::Tensor& given_preds, const at::Tensor& target,
                         const ClassMetricOptions& options)
    : preds(given_preds.is_floating_point()
                ? given_preds.to(c10::promoteTypes(given_preds.scalar_type(), at::kFloat))
                : given_preds.to(at::kLong)) {
  const at::Tensor given =
      target.flatten().to(target.is_floating_point() ? at::kDouble : at::kLong);
  // An empty batch has as many scores as labels, whatever its shape.
  const bool has_classes = preds.is_floating_point() && preds.dim() > 1 && preds.size(1) > 1 &&
                           preds.numel() == given.numel() * preds.size(1);
  if (has_classes) {
    classes = preds.size(1);
    preds = preds.movedim(1, -1).reshape({given.numel(), classes});
  } else if (preds.numel() == given.numel()) {
    preds = preds.flatten();
    if (!preds.is_floating_point()) classes = options.num_classes.value_or(2);
  } else {
    throw InputError(fmt::format(
        "a metric got predictions of shape [{}] for labels of shape [{}]. Pass scores as [samples, "
        "classes], or one number for each label.",
        fmt::join(given_preds.sizes(), ", "), fmt::join(target.sizes(), ", ")));
  }
  if (options.num_classes.value_or(classes) != classes) {
    throw InputError(
        fmt::format("a metric has num_classes {}, but got scores for {}. Leave it out.",
                    options.num_classes.value_or(0), classes));
  }
  if (options.top_k > (has_classes ? classes : 1)) {
    throw InputError(fmt::format("a metric has top_k {}, but got {} scores for a sample. Lower it.",
                                 options.top_k, has_classes ? classes : 1));
  }
  counts = given.ne(options.ignore_index);
  predicts = counts.logical_and(has_classes ? preds.eq(preds).all(1) : preds.eq(preds));
  labels = labels_among(given, counts, classes) * counts;
  if (!preds.is_floating_point()) preds = labels_among(preds, counts, classes);
}

at::Tensor safe_divide(const at::Tensor& dividend, const at::Tensor& divisor) {
  return (dividend.to(at::kDouble) / divisor).masked_fill(divisor.eq(0), 0);
}

at::Tensor averaged(const at::Tensor& scores, const at::Tensor& support,
                    const at::Tensor& is_present, const std::string& average, int64_t pos_label) {
  if (average == "none") return scores;
  if (average == "binary" && scores.numel() != 2) {
    throw InputError(fmt::format(
        "a metric has the average 'binary', but there are {} classes. Use macro or weighted.",
        scores.numel()));
  }
  if (average == "binary" || (average.empty() && scores.numel() == 2)) return scores[pos_label];
  const at::Tensor weights = average == "weighted" ? support : is_present;
  return safe_divide((scores * weights).sum(), weights.sum());
}

}  // namespace detail
}  // namespace fulmen
