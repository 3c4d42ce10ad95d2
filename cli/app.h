#pragma once

#include <fulmen/cli/catalog.h>
#include <fulmen/cli/experiment.h>

#include <type_traits>

namespace fulmen {

/// Options that take the place of a config's, named and written as on the command line:
/// `{{"trainer.precision", "bf16-mixed"}, {"trainer.max_epochs", "3"}}`.
using Overrides = std::vector<std::pair<std::string, std::string>>;

/// The `fulmen` program, to which your own `main` can add classes:
///
///     return fulmen::App().add<Classifier>("Classifier").run(argc, argv);
class App {
 public:
  /// Starts with the built-in classes.
  App();

  /// Lets a config name `T`: a module, data module, callback, logger, schedule, precision plugin,
  /// strategy or optimizer. It is constructed from its `Options`, which have a `describe(Schema&)`,
  /// or from nothing if it has none. An optimizer takes a `std::vector<ParameterGroup>` before
  /// that. A Metric is constructed from nothing, for the `metrics` option of the built-in models.
  template <class T>
  App& add(const std::string& name, const std::string& summary = "") {
    if constexpr (std::is_convertible_v<T*, Metric*>) {
      catalog_.metrics[name] = std::make_shared<T>();
    } else {
      registry_for<T>().template add<T>(name, summary);
    }
    return *this;
  }

  /// Reads a config as `fit --config` does, and builds what it names. Throws InputError, with the
  /// file and the line.
  Experiment load(const std::filesystem::path& config, const Overrides& overrides = {}) const;

  /// Returns the exit status: 0 done, 1 the run failed, 2 bad config or input, 128 + a signal.
  int run(int argc, const char* const* argv) const;
  /// The same, from the arguments after the program's name.
  int run(const std::vector<std::string>& arguments) const;

 private:
  friend class Predictor;

  template <class T>
  auto& registry_for() {
    if constexpr (std::is_convertible_v<T*, Module*>) {
      return catalog_.models;
    } else if constexpr (std::is_convertible_v<T*, DataModule*>) {
      return catalog_.data;
    } else if constexpr (std::is_convertible_v<T*, Callback*>) {
      return catalog_.callbacks;
    } else if constexpr (std::is_convertible_v<T*, Logger*>) {
      return catalog_.loggers;
    } else if constexpr (std::is_convertible_v<T*, LrScheduler*>) {
      return catalog_.lr_schedulers;
    } else if constexpr (std::is_convertible_v<T*, PrecisionPlugin*>) {
      return catalog_.plugins;
    } else if constexpr (std::is_convertible_v<T*, Strategy*>) {
      return catalog_.strategies;
    } else {
      static_assert(
          std::is_convertible_v<T*, torch::optim::Optimizer*>,
          "App::add takes a class that derives publicly from Module, DataModule, Callback, "
          "Logger, LrScheduler, Metric, PrecisionPlugin, Strategy or torch::optim::Optimizer");
      return catalog_.optimizers;
    }
  }

  detail::Catalog catalog_;
};

}  // namespace fulmen
