#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <fulmen/data/tables/model_output.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {

std::string main_output(const Batch& prediction) {
  for (const char* name : {"logits", "output", "probabilities", "probs", "output.0"}) {
    if (prediction.contains(name)) return name;
  }
  return std::ranges::distance(prediction) == 1 ? prediction.begin()->first : "";
}

Batch in_units_of_target(Batch prediction, const DataInfo& info) {
  const std::string main = main_output(prediction);
  if (!info.is_regression || main.empty() || (info.target_mean == 0 && info.target_std == 1))
    return prediction;
  const at::Tensor output = prediction[main];
  // float32 could not tell 1700000000 from 1700000060.
  if (output.defined() && (output.dim() == 0 || output.numel() == output.size(0)))
    prediction.set(main, output.to(at::kDouble) * info.target_std + info.target_mean);
  return prediction;
}

at::Tensor unsqueezed(const at::Tensor& output, int64_t samples) {
  return output.dim() == 0 || (samples == 1 && output.dim() == 1) ? output.unsqueeze(0) : output;
}

std::string ClassReader::name_of(int64_t label) const {
  return label >= 0 && label < std::ssize(classes_) ? classes_[label] : std::to_string(label);
}

// A predict_step may have applied the softmax or the sigmoid itself.
at::Tensor ClassReader::probabilities_of(const std::string& output, const at::Tensor& values) {
  at::Tensor scores = values.to(at::kFloat);
  const bool is_named_so = output.starts_with("prob");
  if (scores.size(1) == 1) {
    const at::Tensor positive = is_named_so ? scores : scores.sigmoid();
    return at::cat({positive.neg() + 1, positive}, 1);
  }
  if (is_named_so) return scores;
  if (output != "logits" && are_probabilities_.value_or(true) &&
      !scores.isnan().all().item<bool>()) {
    // 16 bits add up only roughly, but so may the logits of a row or two. NaN fails neither test.
    const bool is_lenient = are_probabilities_ || scores.size(0) >= 4 || values.element_size() < 4;
    const double slack = is_lenient ? 1e-2 : 1e-4;
    are_probabilities_ =
        !scores.lt(0).any().item<bool>() && !(scores.sum(1) - 1).abs().gt(slack).any().item<bool>();
  }
  return are_probabilities_.value_or(false) ? scores : scores.softmax(1);
}

std::optional<ClassReader::Result> ClassReader::read(const std::string& output,
                                                     const at::Tensor& values) {
  const bool are_scores = values.is_floating_point();
  if (classes_.empty() || (are_scores ? std::max<int64_t>(values.size(1), 2) < std::ssize(classes_)
                                      : values.size(1) > 1))
    return std::nullopt;
  Result result;
  if (!are_scores) {
    const at::Tensor labels = values.to(at::kLong).contiguous();
    for (const int64_t label : std::span(labels.const_data_ptr<int64_t>(), labels.numel()))
      result.names.emplace_back(name_of(label));
    return result;
  }
  const at::Tensor& all = result.probabilities = probabilities_of(output, values).contiguous();
  for (int64_t sample = 0; sample < all.size(0); ++sample) {
    const std::span row(all.const_data_ptr<float>() + sample * all.size(1), all.size(1));
    std::optional<std::string>& name = result.names.emplace_back();
    if (std::ranges::none_of(row, [](float chance) { return std::isnan(chance); }))
      name = name_of(std::ranges::max_element(row) - row.begin());
  }
  return result;
}

}  // namespace fulmen::detail
