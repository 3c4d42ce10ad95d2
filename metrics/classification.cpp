#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/schema.h>
#include <fulmen/metrics/class_inputs.h>

namespace fulmen {
namespace {

constexpr int64_t kMostConfusedClasses = 4096;

// Lone scores are logits if any in the epoch is outside 0 to 1. That is known only at its end, so
// they are counted both ways.
void add_counts(MetricState& state, const detail::ClassInputs& inputs,
                const ClassMetricOptions& options,
                c10::function_ref<at::Tensor(const at::Tensor& predicted)> count) {
  const bool is_lone_score = inputs.preds.dim() == 1 && inputs.preds.is_floating_point();
  const at::Tensor preds =
      is_lone_score && options.from_logits ? inputs.preds.sigmoid() : inputs.preds;
  const at::Tensor is_outside = is_lone_score ? preds.ne(preds.clamp(0, 1)) : inputs.counts;
  state.add("logits", is_outside.logical_and(inputs.predicts).sum() * (is_lone_score ? 1 : 0));
  if (is_lone_score) {
    state.add("counts", count(preds.gt(options.threshold).to(at::kLong)));
    state.add("counts_of_logits", count(preds.sigmoid().gt(options.threshold).to(at::kLong)));
  } else if (options.top_k > 1) {
    const at::Tensor best = std::get<1>(preds.topk(options.top_k));
    const at::Tensor is_among = best.eq(inputs.labels.unsqueeze(1)).any(1);
    state.add("counts", count(at::where(is_among, inputs.labels, best.select(1, 0))));
  } else {
    state.add("counts", count(preds.dim() == 2 ? preds.argmax(1) : preds * inputs.counts));
  }
}

at::Tensor counts_in(const MetricState& state) {
  return state[state["logits"].item<int64_t>() > 0 ? "counts_of_logits" : "counts"];
}

// Unlike bincount, this does not wait for a GPU.
at::Tensor histogram(const at::Tensor& bins, const at::Tensor& counts, int64_t size) {
  return bins.new_zeros({size}).index_add_(0, bins, counts.to(at::kLong));
}

}  // namespace

detail::CountingMetric::CountingMetric(const ClassMetricOptions& options)
    : options_(checked(options, "metric")) {}

void detail::CountingMetric::update(MetricState& state, const at::Tensor& preds,
                                    const at::Tensor& target) const {
  const ClassInputs inputs(preds, target, options_);
  add_counts(state, inputs, options_, [&](const at::Tensor& predicted) {
    const at::Tensor is_correct = predicted.eq(inputs.labels).logical_and(inputs.predicts);
    return at::stack({histogram(inputs.labels, inputs.counts, inputs.classes),
                      histogram(predicted, inputs.predicts, inputs.classes),
                      histogram(predicted, is_correct, inputs.classes)});
  });
}

at::Tensor detail::CountingMetric::score(const MetricState& state, double share_of_predicted,
                                         const std::string& default_average) const {
  const at::Tensor counts = counts_in(state).to(at::kDouble);
  const at::Tensor support = counts[0];
  const at::Tensor predicted = counts[1];
  const at::Tensor correct = counts[2];
  const std::string average = options_.average.value_or(default_average);
  if (average == "micro") return safe_divide(correct.sum(), support.sum());
  // Under top_k, torchmetrics leaves out a class that is only predicted, but not for F1.
  const bool needs_support = options_.top_k > 1 && share_of_predicted != 0.5;
  return averaged(safe_divide(correct, support.lerp(predicted, share_of_predicted)), support,
                  (needs_support ? support : support + predicted).gt(0), average,
                  options_.pos_label);
}

ConfusionMatrix::ConfusionMatrix(const ClassMetricOptions& options)
    : options_(checked(options, "metric")) {
  if (options.average) throw InputError("ConfusionMatrix has no average. Leave it out.");
}

void ConfusionMatrix::update(MetricState& state, const at::Tensor& preds,
                             const at::Tensor& target) const {
  const detail::ClassInputs inputs(preds, target, options_);
  const int64_t classes = inputs.classes;
  if (classes > kMostConfusedClasses) {
    throw InputError(fmt::format("a confusion matrix can have {} classes, not {}. Leave it out.",
                                 kMostConfusedClasses, classes));
  }
  add_counts(state, inputs, options_, [&](const at::Tensor& predicted) {
    return histogram(inputs.labels * classes + predicted, inputs.predicts, classes * classes)
        .view({classes, classes});
  });
}

at::Tensor ConfusionMatrix::compute(const MetricState& state) const { return counts_in(state); }

}  // namespace fulmen
