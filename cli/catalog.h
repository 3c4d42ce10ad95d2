#pragma once

#include <fulmen/core/config_facts.h>
#include <fulmen/core/registry.h>

namespace torch::optim {
class Optimizer;
}

namespace fulmen {

class Callback;
class DataModule;
class Logger;
class LrScheduler;
class Module;
class PrecisionPlugin;
class Strategy;
struct ParameterGroup;

namespace detail {

/// Every class that a config can name, by the section that it goes in.
struct Catalog {
  Registry<Module> models;
  Registry<DataModule> data;
  Registry<torch::optim::Optimizer, const std::vector<ParameterGroup>&> optimizers;
  Registry<LrScheduler> lr_schedulers;
  Registry<Callback> callbacks;
  Registry<Logger> loggers;
  Registry<PrecisionPlugin> plugins;
  /// The user's. `ddp` and `zero` are read with the trainer's options.
  Registry<Strategy> strategies;
  MetricsByName metrics;

  /// Calls `visit(section, registry)` for each.
  void for_each(const auto& visit) const {
    visit("model", models);
    visit("data", data);
    visit("optimizer", optimizers);
    visit("lr_scheduler", lr_schedulers);
    visit("trainer.callbacks", callbacks);
    visit("trainer.logger", loggers);
    visit("trainer.plugins", plugins);
    if (!strategies.entries().empty()) visit("trainer.strategy", strategies);
  }
};

}  // namespace detail
}  // namespace fulmen
