#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fulmen/cli/config.h>
#include <fulmen/cli/experiment.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>

namespace fulmen {

void detail::refuse_class(const char* section, const std::type_info& wanted,
                          const std::type_info& present) {
  throw InputError(
      fmt::format("the config's {} is a {}, but the program asks for a {}. Change one.", section,
                  class_name(present), class_name(wanted)));
}

struct Experiment::Parts {
  /// Adds the file and the line to an error about an option.
  decltype(auto) locating(const auto& code) const {
    try {
      return code();
    } catch (const OptionError& error) {
      detail::locate(error, source);
    }
  }

  void forget_start() {
    run.ckpt_path = run.weights_path = std::nullopt;
    run.weights_strict = true;
    run.weights_prefix.clear();
    run.run_dirs.reset();
  }

  detail::Node source;
  std::unique_ptr<Module> module;
  std::unique_ptr<DataModule> data;
  TrainerOptions options;
  RunOptions run;
  std::optional<Trainer> trainer;
};

Experiment::Experiment(detail::Config config, std::shared_ptr<const detail::ConfigFacts> facts)
    : parts_(std::make_unique<Parts>()) {
  const at::Generator generator = at::detail::createCPUGenerator();
  const detail::OwnGenerator own(generator);
  const detail::Assignment known(detail::config_facts(), facts.get());
  parts_->source = config.source;
  parts_->locating([&] {
    std::tie(parts_->module, parts_->data) = config.seed_and_build();
    parts_->options = config.trainer_options();
    parts_->run = config.run_options();
  });
  parts_->run.generator = generator;
  parts_->run.config_facts = std::move(facts);
}

Experiment::Experiment(Experiment&&) noexcept = default;
Experiment& Experiment::operator=(Experiment&&) noexcept = default;
Experiment::~Experiment() = default;

Metrics Experiment::fit() {
  Metrics metrics = parts_->locating([&] { return trainer().fit(module(), data(), parts_->run); });
  parts_->forget_start();
  return metrics;
}

FitSession Experiment::start_fit() & {
  FitSession session =
      parts_->locating([&] { return trainer().start_fit(module(), data(), parts_->run); });
  parts_->forget_start();
  return session;
}

Metrics Experiment::validate() {
  return parts_->locating([&] { return trainer().validate(module(), data(), parts_->run); });
}

Metrics Experiment::test() {
  return parts_->locating([&] { return trainer().test(module(), data(), parts_->run); });
}

Module& Experiment::any_module() const {
  if (!parts_->module)
    parts_->source.where.fail("the config has no 'model' section. Add one with a class_path.");
  return *parts_->module;
}

DataModule& Experiment::any_data() const { return *parts_->data; }

Trainer& Experiment::trainer() & {
  if (parts_->trainer) return *parts_->trainer;
  return parts_->locating(
      [this]() -> Trainer& { return parts_->trainer.emplace(parts_->options); });
}

TrainerOptions& Experiment::trainer_options() & {
  if (parts_->trainer)
    throw Error("trainer_options: the Trainer is built already. Change them before its first use.");
  return parts_->options;
}

RunOptions& Experiment::run_options() & { return parts_->run; }

}  // namespace fulmen
