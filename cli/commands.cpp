#include <fmt/format.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/cli/command_config.h>
#include <fulmen/cli/commands.h>
#include <fulmen/cli/compare.h>
#include <fulmen/cli/export.h>
#include <fulmen/cli/help.h>
#include <fulmen/cli/init.h>
#include <fulmen/cli/json_schema.h>
#include <fulmen/cli/lr_find.h>
#include <fulmen/cli/own_runs.h>
#include <fulmen/cli/predict.h>
#include <fulmen/cli/report.h>
#include <fulmen/cli/untrained.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/launcher.h>
#include <fulmen/plugins/precision_plugin.h>
#include <fulmen/trainer/placement.h>
#include <fulmen/trainer/trainer.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

void print_metrics(const Metrics& metrics) {
  std::vector<std::vector<std::string>> rows;
  for (const auto& [name, value] : metrics) rows.push_back({name, fmt::format("{:.7g}", value)});
  if (!rows.empty()) print(table(rows));
}

void print_best_checkpoints(const TrainerOptions& options) {
  for (const auto& callback : options.callbacks) {
    const auto* saver = dynamic_cast<const ModelCheckpoint*>(callback.get());
    if (saver == nullptr) continue;
    const auto score = saver->best_model_score();
    if (score && fs::exists(saver->best_model_path().value_or(""))) {
      print(printable(fmt::format("The best checkpoint, with a score of {:.5g}, is {}", *score,
                                  saver->best_model_path().value_or("").string())));
    }
  }
}

void run_experiment(const std::string& command, Experiment& experiment,
                    const PredictOptions& prediction) {
  if (command == "predict") return predict(experiment, prediction);
  if (command == "fit") {
    const TrainerOptions options = experiment.trainer_options();
    experiment.fit();
    print_best_checkpoints(options);
  } else {
    print_metrics(command == "test" ? experiment.test() : experiment.validate());
  }
  if (const auto folder = experiment.trainer().run_dir())
    print(fmt::format("Results are in {}", folder->string()));
}

void refuse_piped_config(const Arguments& arguments) {
  if (!arguments.piped_config) return;
  throw InputError(fmt::format(
      "{}: is not a file, and each worker has to read it again. Save the config to a file.",
      *arguments.piped_config));
}

}  // namespace

std::optional<std::string> answer_without_config(const Arguments& arguments,
                                                 const Catalog& catalog) {
  if (arguments.help_topic) return help_text(catalog, *arguments.help_topic);
  if (arguments.command == "init") return init_project(arguments.operands.front());
  if (arguments.command == "list")
    return list_text(catalog, arguments.operands.empty() ? "" : arguments.operands.front());
  if (arguments.command == "report") return write_report(arguments);
  if (arguments.command == "schema") return json_schema(catalog);
  if (arguments.command == "--version") return version_text();
  return std::nullopt;
}

int run_command(const Arguments& arguments, const Catalog& catalog) {
  const std::vector<fs::path> run_dirs = own_runs(arguments);
  Node tree = arguments.command == "export" ? arguments.config
                                            : completed_from_checkpoint(arguments.config, run_dirs);
  try {
    if (arguments.command == "export") {
      if (arguments.print_config) tree.where.fail("export takes no --print_config. Leave it out.");
      export_weights(tree, catalog, run_dirs);
      return 0;
    }
    std::optional<LrFindOptions> range;
    if (arguments.command == "lr-find") take_options(tree, schema_of(range.emplace()));
    UntrainedOptions untrained;
    PredictOptions prediction;
    Schema own = schema_of(untrained);
    if (arguments.command == "predict") prediction.describe(own);
    if (arguments.command != "fit" &&
        (tree.find("allow_untrained") != nullptr ||
         (arguments.command == "predict" && tree.find("output") != nullptr)))
      take_options(tree, own);
    const auto compared =
        arguments.command == "compare" ? std::optional(take_compare_options(tree)) : std::nullopt;
    Config config = config_of(tree, catalog, arguments, run_dirs);
    if (arguments.print_config) {
      const std::string text = config.to_text();
      print(std::string_view(text).substr(0, text.size() - 1));
      return 0;
    }
    if (!config.model || !config.data) {
      tree.where.fail(
          fmt::format("the config has no '{}' section. Add one with a class_path, or pass --config "
                      "FILE; --help lists the classes.",
                      config.model ? "data" : "model"));
    }
    if (compared) return compare(config, *compared);
    if (const int64_t workers = workers_to_launch(config.trainer); workers > 0) {
      refuse_piped_config(arguments);
      return launch_workers(workers);
    }
    if (range) {
      find_learning_rate(config, *range);
      return 0;
    }
    Experiment experiment(config, facts_of(arguments, catalog), untrained.allow_untrained);
    if (arguments.command == "predict" && !untrained.allow_untrained)
      refuse_random_weights(arguments.command, config, experiment.module());
    run_experiment(arguments.command, experiment, prediction);
    return 0;
  } catch (const OptionError& error) {
    locate(error, tree);
  }
}

}  // namespace fulmen::detail
