#include <ATen/CPUGeneratorImpl.h>
#include <fulmen/backend/allocator.h>
#include <fulmen/backend/memory_limit.h>
#include <fulmen/cli/app.h>
#include <fulmen/cli/command_config.h>
#include <fulmen/cli/commands.h>
#include <fulmen/cli/own_runs.h>
#include <fulmen/cli/untrained.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/random.h>
#include <fulmen/core/signals.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/group.h>

#include <algorithm>

namespace fulmen {

Experiment App::load(const std::filesystem::path& config, const Overrides& overrides) const {
  Overrides options = overrides;
  options.emplace(options.begin(), "config", config.string());
  const detail::Arguments arguments = detail::arguments_for("fit", options);
  const auto run_dirs = detail::own_runs(arguments);
  detail::Node tree = detail::completed_from_checkpoint(arguments.config, run_dirs);
  try {
    detail::UntrainedOptions untrained;
    if (tree.find("allow_untrained") != nullptr)
      detail::take_options(tree, detail::schema_of(untrained));
    return {detail::config_of(tree, catalog_, arguments, run_dirs),
            detail::facts_of(arguments, catalog_), untrained.allow_untrained};
  } catch (const OptionError& error) {
    detail::locate(error, tree);
  }
}

int App::run(int argc, const char* const* argv) const {
  return run(std::vector<std::string>(argv + std::min(argc, 1), argv + argc));
}

int App::run(const std::vector<std::string>& arguments) const {
  std::optional<detail::SignalScope> signals(detail::SignalScope::Response::exit);
  const detail::MemoryGuard memory;
  const detail::OwnGenerator not_the_hosts(at::detail::createCPUGenerator());
  detail::take_print_failure();
  try {
    const detail::Arguments parsed = detail::parse_arguments(arguments);
    if (detail::nearest_node(parsed.config, "trainer.handle_signals").as_boolean() == false)
      signals.reset();
    const auto facts = detail::facts_of(parsed, catalog_);
    const detail::Assignment known(detail::config_facts(), facts.get());
    const std::optional<std::string> text = detail::answer_without_config(parsed, catalog_);
    if (text) print(std::string_view(*text).substr(0, text->size() - 1));
    const int status = text ? 0 : detail::run_command(parsed, catalog_);
    if (const std::string cause = detail::take_print_failure(); !cause.empty())
      throw Error("the results could not be written to stdout: " + cause +
                  ". Send them elsewhere.");
    return status;
  } catch (const Interrupted& interruption) {
    note(detail::printable(interruption.what()));
    return 128 + interruption.signal();
  } catch (const InputError& error) {
    detail::Group::current().report(error);
    note(detail::printable(error.what()));
    return 2;
  } catch (const std::exception& error) {
    detail::Group::current().report(error);
    const bool with_trace = std::ranges::count(arguments, "--traceback") > 0;
    const std::string message =
        detail::out_of_memory_message(error).value_or(detail::message_of(error));
    note("error: " + detail::printable(with_trace ? error.what() : message));
    return 1;
  } catch (...) {
    note("error: the run threw something that is not a std::exception.");
    return 1;
  }
}

}  // namespace fulmen
