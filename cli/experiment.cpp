#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>
#include <fulmen/cli/config.h>
#include <fulmen/cli/experiment.h>
#include <fulmen/cli/untrained.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/run/run.h>

namespace fulmen {

namespace {

// They change when the host writes to a weight.
std::vector<int64_t> versions_of(const Module& module) {
  std::vector<int64_t> versions;
  for (const at::Tensor& weight : module.parameters())
    versions.push_back(weight.defined() ? weight._version() : 0);
  return versions;
}

}  // namespace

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
      detail::locate(error, config.source);
    }
  }

  void forget_start() {
    allows_untrained = true;
    run.ckpt_path = run.weights_path = std::nullopt;
    run.weights_strict = true;
    run.weights_prefix.clear();
    run.run_dirs.reset();
  }

  detail::Config config;
  bool allows_untrained;
  /// The result of `versions_of` when the module was built.
  std::vector<int64_t> first_versions;
  std::unique_ptr<Module> module;
  std::unique_ptr<DataModule> data;
  TrainerOptions options;
  RunOptions run;
  std::optional<Trainer> trainer;
};

Experiment::Experiment(detail::Config config, std::shared_ptr<const detail::ConfigFacts> facts,
                       bool allows_untrained)
    : parts_(new Parts{std::move(config), allows_untrained}) {
  const at::Generator generator = at::detail::createCPUGenerator();
  const detail::OwnGenerator own(generator);
  const detail::Assignment known(detail::config_facts(), facts.get());
  parts_->locating([&] {
    std::tie(parts_->module, parts_->data) = parts_->config.seed_and_build();
    parts_->options = parts_->config.trainer_options();
    parts_->run = parts_->config.run_options();
  });
  if (parts_->module) parts_->first_versions = versions_of(*parts_->module);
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

FitSession Experiment::start_fit() {
  FitSession session =
      parts_->locating([&] { return trainer().start_fit(module(), data(), parts_->run); });
  parts_->forget_start();
  session.owner_ = parts_;
  return session;
}

void Experiment::check_weights(const std::string& command) const {
  if (parts_->allows_untrained || parts_->run.ckpt_path || parts_->run.weights_path ||
      versions_of(any_module()) != parts_->first_versions)
    return;
  const detail::Assignment known(detail::config_facts(), parts_->run.config_facts.get());
  parts_->locating([&] { detail::refuse_random_weights(command, parts_->config, any_module()); });
}

Metrics Experiment::validate() {
  check_weights("validate");
  return parts_->locating([&] { return trainer().validate(module(), data(), parts_->run); });
}

Metrics Experiment::test() {
  check_weights("test");
  return parts_->locating([&] { return trainer().test(module(), data(), parts_->run); });
}

Module& Experiment::any_module() const {
  if (!parts_->module)
    parts_->config.source.where.fail(
        "the config has no 'model' section. Add one with a class_path.");
  return *parts_->module;
}

DataModule& Experiment::any_data() const { return *parts_->data; }

Trainer& Experiment::trainer() & {
  if (parts_->trainer) return *parts_->trainer;
  Trainer& built =
      parts_->locating([this]() -> Trainer& { return parts_->trainer.emplace(parts_->options); });
  built.parts_->is_an_experiments = true;
  return built;
}

TrainerOptions& Experiment::trainer_options() & {
  if (parts_->trainer)
    throw Error("trainer_options: the Trainer is built already. Change them before its first use.");
  return parts_->options;
}

RunOptions& Experiment::run_options() & { return parts_->run; }

}  // namespace fulmen
