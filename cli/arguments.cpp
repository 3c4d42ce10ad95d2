#include <fmt/format.h>
#include <fulmen/cli/arguments.h>
#include <fulmen/cli/lightning_config.h>
#include <fulmen/cli/output_paths.h>
#include <fulmen/cli/yaml/interpolation.h>
#include <fulmen/cli/yaml/overrides.h>
#include <fulmen/cli/yaml/yaml.h>
#include <fulmen/core/option_types.h>
#include <fulmen/core/text.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// "--help [TOPIC]", "help [TOPIC]", or Lightning's "--model.help CLASS".
std::optional<std::string> help_topic(const std::vector<std::string>& words) {
  for (size_t index = 0; index < words.size(); ++index) {
    const std::string name = words[index].substr(0, words[index].find('='));
    const bool of_section = name.starts_with("--") && name.ends_with(".help");
    if (name != "--help" && name != "-h" && !of_section && (index > 0 || name != "help")) continue;
    if (name != words[index]) return words[index].substr(name.size() + 1);
    if (index + 1 < words.size() && !words[index + 1].starts_with('-')) return words[index + 1];
    if (of_section) return name.substr(2, name.rfind('.') - 2);
    return std::ranges::count(kCommandsWithOptions, words.front()) > 0 ? words.front() : "";
  }
  return std::nullopt;
}

void apply_option(Arguments& arguments, const std::string& name, const std::string& value,
                  const Location& where) {
  if (name == "--config" || name == "-c") {
    const std::filesystem::path path = Codec<std::filesystem::path>::read(Node::scalar(value));
    Node file = section_for_command(read_config(path), arguments.command);
    read_sub_configs(file);
    if (std::filesystem::is_regular_file(path)) {
      arguments.config_files.push_back(path);
    } else {
      arguments.piped_config = value;
    }
    if (is_saved_by_run(file, path)) follow_moved_file(file, path);
    // Messages about what is missing then name the file.
    if (arguments.config.children.empty()) arguments.config.where = file.where;
    merge_file(arguments.config, std::move(file));
  } else {
    Node typed = parse_value(value, where);
    read_sub_configs(typed, name.substr(2, name.ends_with('+') ? name.size() - 3 : name.size()));
    set_option(arguments.config, name.substr(2), std::move(typed));
  }
}

struct PlainCommand {
  std::string_view name;
  std::string_view usage;
  size_t fewest_operands;
  size_t most_operands;
};
constexpr PlainCommand kPlainCommands[] = {
    {"init", "init DIR", 1, 1},
    {"list", "list [SECTION]", 0, 1},
    {"report", "report RUN_DIR... [--output FILE]", 1, SIZE_MAX},
    {"schema", "schema", 0, 0},
    {"--version", "--version", 0, 0}};

// If the command is one of `kPlainCommands`, reads its words into `arguments` and returns true.
bool takes_no_config(const std::vector<std::string>& words, Arguments& arguments,
                     const Location& where) {
  if (words.empty()) return false;
  const auto* command = std::ranges::find(kPlainCommands, words.front(), &PlainCommand::name);
  if (command == std::end(kPlainCommands)) return false;
  const auto refuse = [&] { where.fail(fmt::format("the command is: fulmen {}", command->usage)); };
  for (auto word = words.begin() + 1; word != words.end(); ++word) {
    if (command->name == "report" && word->starts_with("--output=")) {
      arguments.output = word->substr(word->find('=') + 1);
    } else if (command->name == "report" && *word == "--output" && word + 1 != words.end()) {
      arguments.output = *++word;
    } else if (word->empty() || word->starts_with('-')) {
      refuse();
    } else {
      arguments.operands.push_back(*word);
    }
  }
  const size_t operands = arguments.operands.size();
  if (operands < command->fewest_operands || operands > command->most_operands ||
      arguments.output == "")
    refuse();
  arguments.command = words.front();
  return true;
}

std::string unknown_command_advice(const std::string& typed, std::vector<std::string> commands) {
  for (const PlainCommand& command : kPlainCommands) commands.emplace_back(command.name);
  return suggest(typed, commands);
}

}  // namespace

Arguments parse_arguments(const std::vector<std::string>& words) {
  const Location where = Location::command_line();
  Arguments arguments{.config = Node::map(where), .help_topic = help_topic(words)};
  if (arguments.help_topic) return arguments;

  if (takes_no_config(words, arguments, where)) return arguments;

  const std::vector<std::string> commands(std::begin(kConfigCommands), std::end(kConfigCommands));
  std::vector<std::pair<std::string, std::string>> options;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const size_t equals = word->find('=');
    const std::string name = word->substr(0, equals);
    if (!word->starts_with("--") && name != "-c") {
      if (!arguments.command.empty()) {
        where.fail(
            fmt::format("'{}' belongs to no option. Pass a file as --config FILE, a value as "
                        "--name VALUE, and a list in quotes, as in '[1, 2]'.",
                        *word));
      }
      if (std::ranges::count(kPlainCommands, *word, &PlainCommand::name) > 0)
        where.fail(fmt::format("'{}' takes no options. Leave them out.", *word));
      if (std::ranges::count(commands, *word) == 0) {
        where.fail(fmt::format("unknown command '{}'. {}", *word,
                               unknown_command_advice(*word, commands)));
      }
      arguments.command = *word;
    } else if (*word == "--print_config") {
      arguments.print_config = true;
    } else if (*word == "--traceback") {
      continue;  // App reads this one, since it must hold for errors in here too.
    } else if (equals != std::string::npos && equals + 1 < word->size()) {
      options.emplace_back(name, word->substr(equals + 1));
    } else if (equals == std::string::npos && word + 1 != words.end() &&
               !word[1].starts_with("--") &&
               (!word[1].empty() || name.find('.') != std::string::npos)) {
      options.emplace_back(name, *++word);
    } else {
      const std::string guess = did_you_mean(name, {"--print_config", "--traceback", "--help"});
      where.fail(fmt::format("'{0}' needs a value, as in {0} VALUE. {1}", name, guess));
    }
  }
  // Options are applied last, since the command decides which section of a config file is read.
  for (const auto& [name, value] : options) apply_option(arguments, name, value, where);
  if (std::ranges::count(commands, arguments.command) == 0) {
    where.fail("a command is needed, such as fit, validate, test or predict. Try --help.");
  }
  resolve_interpolations(arguments.config);
  return arguments;
}

}  // namespace fulmen::detail
