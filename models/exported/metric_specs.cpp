#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/metrics/classification.h>
#include <fulmen/metrics/metric_names.h>
#include <fulmen/models/exported/metric_specs.h>

namespace fulmen::detail {

std::shared_ptr<const Metric> metric_of_spec(const Json& spec) {
  ClassMetricOptions options;
  if (spec.contains("average")) options.average = spec.at("average").get<std::string>();
  if (spec.contains("num_classes")) options.num_classes = spec.at("num_classes").get<int64_t>();
  options.top_k = spec.value("top_k", options.top_k);
  options.threshold = spec.value("threshold", options.threshold);
  options.ignore_index = spec.value("ignore_index", options.ignore_index);
  const auto name = spec.at("name").get<std::string>();
  if (auto metric = built_in_metric(name, options)) return metric;
  throw InputError(fmt::format("it logs the metric '{:.50}'. Update fulmen.", name));
}

}  // namespace fulmen::detail
