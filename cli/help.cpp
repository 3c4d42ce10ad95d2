#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fulmen/backend/device/gpu.h>
#include <fulmen/backend/kernels/gemm.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/cli/arguments.h>
#include <fulmen/cli/compare.h>
#include <fulmen/cli/export.h>
#include <fulmen/cli/help.h>
#include <fulmen/cli/lr_find.h>
#include <fulmen/cli/predict.h>
#include <fulmen/core/text.h>
#include <torch/version.h>

#include "build_facts.h"

namespace fulmen::detail {
namespace {

constexpr std::string_view kUsage = R"(Usage: fulmen COMMAND [--config FILE]... [--NAME VALUE]...

Commands:
  fit       Train a model
  validate  Run it on the validation data
  test      Run it on the test data
  predict   Print or save its predictions; --output names a .csv or .parquet file
  compare   Train it in several precisions, and say whether one is worse
  lr-find   Train it briefly at a rising rate, and suggest a learning rate
  export    Write a checkpoint's weights to --output: a .safetensors or .pt2 file, or a folder

  report RUN_DIR... [--output FILE]
                  Write one HTML page on these runs, by default report.html, and say what looks wrong
  init DIR        Write a small project of your own to start from
  list [SECTION]  List the classes that a config can name
  schema          Print a JSON Schema of configs, for an editor
  --version       Print the versions of fulmen and LibTorch, and the kernels in use

Options, of which later ones win:
  --config FILE               Read a YAML config
  --trainer.precision 16      Set any option by its dotted name
  --model.sizes '[49, 10]'    Short for --model.init_args.sizes
  --trainer.callbacks+=CLASS  Add a callback; --trainer.callbacks.NAME then sets its options
  --ckpt_path FILE            Resume, or evaluate; with no --config, use the config it holds
  --allow_untrained true      Let validate, test or predict use random weights
  --print_config              Print the config with every option filled in, and exit
  --traceback                 Show LibTorch's stack trace with its errors
  --help TOPIC                List the options of config, trainer, strategy, amp, a command or a class

Exit status: 0 done; 1 the run failed; 2 bad config or input file.
)";

template <class Options>
std::string section_help(std::string_view title) {
  Options options;
  const Schema schema = schema_of(options);
  return fmt::format("{}:\n{}", title, options_help(schema));
}

std::string class_list(std::string_view section, const auto& registry) {
  std::vector<std::vector<std::string>> rows;
  for (const auto& [name, entry] : registry.entries()) rows.push_back({name, entry.summary});
  return fmt::format("Classes for {}:\n{}\n", section, table(rows));
}

}  // namespace

std::string list_text(const Catalog& catalog, const std::string& section) {
  std::string text;
  std::vector<std::string> sections;
  catalog.for_each([&](std::string_view name, const auto& registry) {
    sections.emplace_back(name.substr(name.find('.') + 1));
    if (section.empty() || section == name || section == sections.back())
      text += (text.empty() ? "" : "\n") + class_list(name, registry);
  });
  if (!text.empty()) return text;
  throw InputError(
      fmt::format("there is no section '{}'. {}", section, suggest(section, sections)));
}

std::string version_text() {
  std::string gpus;
  for (int64_t index = 0; index < gpu_count(); ++index)
    gpus += (index > 0 ? ", " : "") +
            gpu_model({c10::kCUDA, static_cast<c10::DeviceIndex>(index)}).name;
  return fmt::format(
      "fulmen {}\nLibTorch {}\nCPU kernels: {}, on {} thread(s)\nFast kernels: attention, "
      "activations, norms, cross entropy{}\nGPUs: {}\n",
      kVersion, TORCH_VERSION, vector_code_name(), at::get_num_threads(),
      has_fast_gemm() ? ", products, convolutions"
                      : "; not products or convolutions, which need oneDNN and AVX2",
      gpus.empty() ? "none; " + why_no_gpu() : gpus);
}

std::string help_text(const Catalog& catalog, const std::string& topic) {
  if (topic == "config") return section_help<Sections>("Top-level options");
  if (topic == "trainer") return section_help<TrainerSection>("Options of trainer");
  if (topic == "compare")
    return section_help<CompareOptions>("Options of compare, as --NAME VALUE, beside those of fit");
  if (topic == "lr-find")
    return section_help<LrFindOptions>("Options of lr-find, as --NAME VALUE, beside those of fit");
  if (topic == "predict")
    return section_help<PredictOptions>("Options of predict, as --NAME VALUE, beside those of fit");
  if (topic == "export")
    return section_help<ExportOptions>("Options of export, as --NAME VALUE, beside --ckpt_path");
  if (topic == "strategy" || lowercase(topic).ends_with("ddpstrategy") ||
      lowercase(topic) == "zerostrategy")
    return section_help<StrategyOptions>("Options of trainer.strategy, under init_args");
  if (topic == "amp") return section_help<AmpOptions>("Options of amp");

  const bool overview =
      topic.empty() || topic == "report" || std::ranges::count(kConfigCommands, topic) > 0;
  const std::string wanted = lowercase(topic.substr(topic.rfind('.') + 1));
  std::string text = overview ? std::string(kUsage) + "\n" + list_text(catalog, "") : "";
  std::vector<std::string> topics = {"config", "trainer", "strategy", "amp"};
  topics.insert(topics.end(), kCommandsWithOptions.begin(), kCommandsWithOptions.end());
  catalog.for_each([&](std::string_view section, const auto& registry) {
    if (topic == section) text += class_list(section, registry);
    for (const auto& [name, entry] : registry.entries()) {
      topics.push_back(name);
      if (lowercase(name) != wanted) continue;
      text += fmt::format("{}, for {}{}{}\n{}", name, section, entry.summary.empty() ? "" : ": ",
                          entry.summary, options_help(entry.blueprint().schema));
    }
  });
  if (text.empty())
    throw InputError(fmt::format("there is no help on '{}'. {}", topic, suggest(topic, topics)));
  return text;
}

}  // namespace fulmen::detail
