#include <fmt/format.h>
#include <fulmen/core/config_facts.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/metrics/classification.h>
#include <fulmen/metrics/metric_names.h>
#include <fulmen/metrics/regression.h>

#include <algorithm>
#include <charconv>

namespace fulmen::detail {
namespace {

// Null if the name has options that the metric lacks.
template <class T>
std::shared_ptr<const Metric> make_metric(const ClassMetricOptions& options) {
  if constexpr (std::is_constructible_v<T, ClassMetricOptions>) {
    return std::make_shared<T>(options);
  } else if (options.average || options.top_k != 1) {
    return nullptr;
  } else if constexpr (std::is_same_v<T, Perplexity>) {
    return std::make_shared<T>(options.ignore_index);
  } else {
    return std::make_shared<T>();
  }
}

struct BuiltInMetric {
  const char* name;
  /// torchmetrics' name.
  const char* alias;
  std::shared_ptr<const Metric> (*make)(const ClassMetricOptions&);
};
constexpr BuiltInMetric kBuiltInMetrics[] = {
    {"accuracy", "Accuracy", make_metric<Accuracy>},
    {"precision", "Precision", make_metric<Precision>},
    {"recall", "Recall", make_metric<Recall>},
    {"f1", "F1Score", make_metric<F1Score>},
    {"auroc", "AUROC", make_metric<AUROC>},
    {"average_precision", "AveragePrecision", make_metric<AveragePrecision>},
    {"confusion_matrix", "ConfusionMatrix", make_metric<ConfusionMatrix>},
    {"mae", "MeanAbsoluteError", make_metric<MeanAbsoluteError>},
    {"mse", "MeanSquaredError", make_metric<MeanSquaredError>},
    {"rmse", "RootMeanSquaredError", make_metric<RootMeanSquaredError>},
    {"r2", "R2Score", make_metric<R2Score>},
    {"perplexity", "Perplexity", make_metric<Perplexity>}};

std::string letters_of(std::string_view name) {
  std::string letters = lowercase(name);
  std::erase_if(letters, [](char letter) { return letter == '_' || letter == '-'; });
  return letters;
}

// Takes "top5" off the name's start, and an average off its end.
ClassMetricOptions take_options_of(std::string& letters) {
  ClassMetricOptions options;
  if (letters.starts_with("top")) {
    const char* const last = std::to_address(letters.end());
    const auto [end, error] = std::from_chars(&letters[3], last, options.top_k);
    if (error == std::errc()) letters.erase(0, end - letters.data());
  }
  for (const std::string_view average : {"binary", "micro", "macro", "weighted", "perclass"}) {
    if (options.average || !letters.ends_with(average)) continue;
    letters.resize(letters.size() - average.size());
    options.average = average == "perclass" ? "none" : average;
  }
  return options;
}

}  // namespace

std::vector<std::string> built_in_metric_names() {
  std::vector<std::string> names;
  for (const BuiltInMetric& known : kBuiltInMetrics) names.emplace_back(known.name);
  return names;
}

std::shared_ptr<const Metric> built_in_metric(const std::string& name,
                                              const ClassMetricOptions& options) {
  const std::string letters = letters_of(name);
  for (const BuiltInMetric& known : kBuiltInMetrics) {
    if (letters == letters_of(known.name) || letters == letters_of(known.alias))
      return known.make(options);
  }
  return nullptr;
}

std::shared_ptr<const Metric> metric_named(const std::string& name, const std::string& option,
                                           int64_t pos_label, bool from_logits) {
  std::string letters = letters_of(name);
  std::vector<std::string> names;
  if (const ConfigFacts* facts = config_facts()) {
    for (const auto& [own_name, metric] : facts->metrics) {
      if (letters_of(own_name) == letters) return metric;
      names.push_back(own_name);
    }
  }
  ClassMetricOptions options = take_options_of(letters);
  options.pos_label = pos_label;
  options.from_logits = from_logits;
  try {
    if (auto metric = built_in_metric(letters, options)) return metric;
  } catch (const InputError& error) {
    throw OptionError(option, fmt::format("has '{}': {}", name, error.what()));
  }
  std::ranges::copy(built_in_metric_names(), std::back_inserter(names));
  throw OptionError(option,
                    fmt::format("has '{}', which is no metric. {}", name, suggest(name, names)));
}

}  // namespace fulmen::detail
