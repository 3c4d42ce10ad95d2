#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

namespace fulmen {

class Metric;

namespace detail {

using MetricsByName = std::map<std::string, std::shared_ptr<const Metric>>;

/// What the classes that a config names may ask about it, while they are built or run.
struct ConfigFacts {
  /// Whether the config of the checkpoint that is loaded has this word as a value or a class.
  std::function<bool(const std::string&)> saved_config_has;
  /// Those that the user has added to the App.
  MetricsByName metrics;
};

/// This thread's. Null if no config is at work.
const ConfigFacts*& config_facts();

}  // namespace detail
}  // namespace fulmen
