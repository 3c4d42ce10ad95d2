#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linspace.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/trapezoid.h>
#include <ATen/ops/where.h>
#include <fulmen/core/error.h>
#include <fulmen/core/schema.h>
#include <fulmen/metrics/class_inputs.h>

#include <cmath>

namespace fulmen {
namespace {

constexpr int64_t kMostCurvePoints = 400;

// From 0 to 1. As in torchmetrics, it stays at 0 for a class without such samples.
at::Tensor rate_of(const at::Tensor& positives) {
  const at::Tensor from_zero = at::cat({positives.new_zeros({1}), positives});
  return detail::safe_divide(from_zero, from_zero[-1]);
}

// Each class's probability against the rest, in an order-keeping form that does not round to 0
// or 1.
class LogOdds {
 public:
  explicit LogOdds(const at::Tensor& logits)
      : logits_(logits),
        probabilities_(logits.softmax(1)),
        all_(logits.logsumexp(1)),
        all_but_best_(logits.scatter(1, logits.argmax(1, true), -INFINITY).logsumexp(1)) {}

  at::Tensor of(int64_t label) const {
    const at::Tensor logit = logits_.select(1, label).to(at::kDouble);
    const at::Tensor probability = probabilities_.select(1, label).to(at::kDouble);
    // Between the ends, samples tie where they do in torchmetrics.
    return at::where(probability.gt(0.99), logit - all_but_best_,
                     at::where(probability.lt(1e-30), logit - all_, probability.logit()));
  }

 private:
  at::Tensor logits_;
  at::Tensor probabilities_;
  at::Tensor all_;
  at::Tensor all_but_best_;
};

}  // namespace

detail::RankingMetric::RankingMetric(const ClassMetricOptions& options)
    : options_(checked(options, "metric")) {
  if (options_.average == "micro" || options_.top_k != 1 || options_.threshold != 0.5) {
    throw InputError(
        "AUROC and AveragePrecision have no micro average, top_k or threshold. Leave them out.");
  }
}

void detail::RankingMetric::update(MetricState& state, const at::Tensor& preds,
                                   const at::Tensor& target) const {
  if (!preds.is_floating_point())
    throw InputError("AUROC and AveragePrecision rank scores. Pass logits or probabilities.");
  const ClassInputs inputs(preds, target, options_);
  state.append("scores", inputs.preds);
  state.append("labels", inputs.labels.masked_fill(inputs.counts.logical_not(), -1));
}

std::vector<at::Tensor> detail::RankingMetric::for_each_class(const MetricState& state,
                                                              PerClass of_class) const {
  const at::Tensor kept = state["labels"].ge(0).nonzero().flatten();
  const at::Tensor labels = state["labels"].index_select(0, kept);
  at::Tensor scores = state["scores"].index_select(0, kept);
  std::optional<LogOdds> odds;
  if (scores.dim() == 2 && (options_.from_logits || !scores.equal(scores.clamp(0, 1))))
    odds.emplace(scores);
  if (scores.dim() == 1) scores = at::stack({scores.neg(), scores}, 1);
  std::vector<at::Tensor> results;
  results.reserve(scores.size(1));
  for (int64_t label = 0; label < scores.size(1); ++label) {
    const at::Tensor own = odds ? odds->of(label) : scores.select(1, label);
    const auto [sorted, order] = own.sort(0, /*descending=*/true);
    const at::Tensor is_right = labels.index_select(0, order).eq(label);
    // Equal scores pass a threshold together.
    const at::Tensor ends_tie = sorted.ne(at::cat({sorted, sorted.new_full({1}, NAN)}).slice(0, 1));
    results.push_back(
        of_class({is_right.logical_not().cumsum(0, at::kDouble).masked_select(ends_tie),
                  is_right.cumsum(0, at::kDouble).masked_select(ends_tie)}));
  }
  return results;
}

at::Tensor detail::RankingMetric::score(const MetricState& state, bool skips_absent_classes,
                                        PerClass of_class) const {
  at::Tensor scores = at::stack(for_each_class(state, of_class));
  if (state["scores"].isnan().any().item<bool>()) scores.fill_(NAN);
  const at::Tensor support = state["labels"].add(1).bincount({}, scores.numel() + 1).slice(0, 1);
  // torchmetrics skips none if every label is 0.
  const bool skips = skips_absent_classes && support.slice(0, 1).any().item<bool>();
  const at::Tensor counts = support.ge(skips ? 1 : 0);
  if (options_.average == "none") return scores.masked_fill(counts.logical_not(), NAN);
  return averaged(scores, support, counts, options_.average.value_or(""), options_.pos_label);
}

std::vector<at::Tensor> detail::RankingMetric::lines(const MetricState& state,
                                                     PerClass of_class) const {
  std::vector<at::Tensor> all = for_each_class(state, of_class);
  if (all.size() == 2) all = {all[options_.pos_label]};
  for (at::Tensor& line : all) {
    if (line.size(0) <= kMostCurvePoints) continue;
    line = line.index_select(
        0, at::linspace(0, line.size(0) - 1, kMostCurvePoints, at::kDouble).round().to(at::kLong));
  }
  return all;
}

at::Tensor AUROC::compute(const MetricState& state) const {
  return score(state, /*skips_absent_classes=*/false, [](const Positives& positives) {
    return at::trapezoid(rate_of(positives.right), rate_of(positives.wrong));
  });
}

std::optional<MetricCurves> AUROC::curves(const MetricState& state) const {
  return MetricCurves{"false positive rate", "true positive rate",
                      lines(state, [](const Positives& positives) {
                        return at::stack({rate_of(positives.wrong), rate_of(positives.right)}, 1);
                      })};
}

at::Tensor AveragePrecision::compute(const MetricState& state) const {
  return score(state, /*skips_absent_classes=*/true, [](const Positives& positives) {
    const auto& [wrong, right] = positives;
    return (rate_of(right).diff() * right / (right + wrong)).sum();
  });
}

std::optional<MetricCurves> AveragePrecision::curves(const MetricState& state) const {
  return MetricCurves{"recall", "precision", lines(state, [](const Positives& positives) {
                        const auto& [wrong, right] = positives;
                        return at::stack({rate_of(right).slice(0, 1), right / (right + wrong)}, 1);
                      })};
}

}  // namespace fulmen
