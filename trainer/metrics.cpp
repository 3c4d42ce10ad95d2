#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/metrics.h>

namespace fulmen {

double monitored_metric(const Metrics& metrics, const std::string& name,
                        const std::string& watcher) {
  if (const auto found = metrics.find(name); found != metrics.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(metrics.size());
  for (const auto& entry : metrics) names.push_back(entry.first);
  throw InputError(fmt::format("{} monitors '{}', which has not been logged. {}", watcher, name,
                               detail::suggest(name, names)));
}

}  // namespace fulmen
