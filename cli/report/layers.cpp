#include <fulmen/cli/report/layers.h>

#include <algorithm>
#include <cstring>

namespace fulmen::detail {

std::vector<LayerSummary> layers_of(const RunLog& run) {
  constexpr std::string_view kPrefix = "gradients/";
  std::map<std::string, LayerSummary> by_name;
  for (const auto& [column, samples] : run.columns) {
    const size_t slash = column.rfind('/');
    if (!column.starts_with(kPrefix) || slash < kPrefix.size()) continue;
    const std::string name = column.substr(kPrefix.size(), slash - kPrefix.size());
    LayerSummary& layer = by_name.try_emplace(name, LayerSummary{name}).first->second;
    if (column.ends_with("/norm")) layer.norms = samples;
    if (column.ends_with("/underflow")) layer.underflow = mean_of(samples);
    if (column.ends_with("/zeros")) layer.zeros = mean_of(samples);
    if (column.ends_with("/headroom"))
      layer.least_headroom = std::ranges::min(samples, {}, &Sample::y).y;
    if (column.ends_with("/overflowed_first")) layer.first_overflows = samples.size();
  }
  std::vector<LayerSummary> layers;
  layers.reserve(by_name.size());
  for (auto& [name, layer] : by_name) layers.push_back(std::move(layer));
  std::ranges::sort(layers, [](const LayerSummary& a, const LayerSummary& b) {
    return strverscmp(a.name.c_str(), b.name.c_str()) < 0;
  });
  return layers;
}

}  // namespace fulmen::detail
