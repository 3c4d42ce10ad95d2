#include <fmt/format.h>
#include <fulmen/cli/compare.h>
#include <fulmen/cli/help.h>
#include <fulmen/core/text.h>

namespace fulmen::detail {
namespace {

constexpr std::string_view kUsage = R"(Usage: fulmen COMMAND [--config FILE]... [--NAME VALUE]...

Commands:
  fit       Train a model
  validate  Run it on the validation data
  test      Run it on the test data
  predict   Print or save its predictions
  compare   Train it in several precisions, and say whether one is worse

Options, of which later ones win:
  --config FILE               Read a YAML config
  --trainer.precision 16      Set any option by its dotted name
  --model.sizes '[49, 10]'    Short for --model.init_args.sizes
  --trainer.callbacks+=CLASS  Add a callback; --trainer.callbacks.NAME then sets its options
  --ckpt_path FILE            Resume, or evaluate; with no --config, use the config it holds
  --print_config              Print the config with every option filled in, and exit
  --traceback                 Show LibTorch's stack trace with its errors
  --help TOPIC                List the options of config, trainer, strategy, amp, compare or a class

Exit status: 0 done; 1 the run failed; 2 bad config or input file.
)";

template <class Options>
std::string section_help(std::string_view title) {
  Options options;
  Schema schema;
  options.describe(schema);
  return fmt::format("{}:\n{}", title, options_help(schema));
}

std::string class_list(std::string_view section, const auto& registry) {
  std::vector<std::vector<std::string>> rows;
  for (const auto& [name, entry] : registry.entries()) rows.push_back({name, entry.summary});
  return fmt::format("Classes for {}:\n{}\n", section, table(rows));
}

}  // namespace

std::string help_text(const Catalog& catalog, const std::string& topic) {
  if (topic == "config") return section_help<Sections>("Top-level options");
  if (topic == "trainer") return section_help<TrainerSection>("Options of trainer");
  if (topic == "compare")
    return section_help<CompareOptions>("Options of compare, as --NAME VALUE, beside those of fit");
  if (topic == "strategy" || lowercase(topic).ends_with("ddpstrategy"))
    return section_help<StrategyOptions>("Options of trainer.strategy, under init_args");
  if (topic == "amp") return section_help<AmpOptions>("Options of amp");

  const bool overview = topic.empty() || topic == "fit" || topic == "validate" || topic == "test" ||
                        topic == "predict";
  const std::string wanted = lowercase(topic.substr(topic.rfind('.') + 1));
  std::string text(overview ? kUsage : "");
  std::vector<std::string> topics = {"config", "trainer", "strategy", "amp", "compare"};
  catalog.for_each([&](std::string_view section, const auto& registry) {
    if (overview) text += "\n";
    if (overview || topic == section) text += class_list(section, registry);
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
