#pragma once

#include <fulmen/trainer/trainer.h>

namespace fulmen {

namespace detail {
struct Config;
[[noreturn]] void refuse_class(const char* section, const std::type_info& wanted,
                               const std::type_info& present);
}  // namespace detail

/// What a config describes, built: the Trainer, the module and the data. `App::load` makes one.
///
///     Experiment experiment = App().add<Surrogate>("Surrogate").load("run.yaml");
///     experiment.fit();
///
/// Its random numbers follow from the config's seed, and are not the host's.
class Experiment {
 public:
  /// Internal.
  Experiment(detail::Config config, std::shared_ptr<const detail::ConfigFacts> facts,
             bool allows_untrained);
  Experiment(Experiment&& other) noexcept;
  Experiment& operator=(Experiment&& other) noexcept;
  ~Experiment();

  // As the commands of these names. They load the config's `ckpt_path` or `weights_path`, until a
  // fit has given the module the weights to go on with.
  Metrics fit();
  FitSession start_fit();
  Metrics validate();
  Metrics test();

  /// Before those calls, it has its initial weights. Throws if the config names no model, or one
  /// that is no `T`.
  template <class T = Module>
  T& module() & {
    return as<T>(any_module(), "model");
  }
  /// Without a `data` section, it is a DataModule that has no loaders.
  template <class T = DataModule>
  T& data() & {
    return as<T>(any_data(), "data");
  }
  /// It is built on first use.
  Trainer& trainer() &;
  /// To add a callback that holds your objects, for example. Throws once the Trainer is built.
  TrainerOptions& trainer_options() &;
  /// The config's optimizer, schedule and checkpoint. Pass it along if you call the Trainer
  /// yourself.
  RunOptions& run_options() &;

 private:
  struct Parts;

  template <class T>
  static T& as(auto& object, const char* section) {
    if (auto* typed = dynamic_cast<T*>(&object)) return *typed;
    detail::refuse_class(section, typeid(T), typeid(object));
  }
  void check_weights(const std::string& command) const;
  Module& any_module() const;
  DataModule& any_data() const;

  // Shared with a FitSession, which may outlive this.
  std::shared_ptr<Parts> parts_;
};

}  // namespace fulmen
