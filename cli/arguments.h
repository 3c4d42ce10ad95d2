#pragma once

#include <fulmen/core/node.h>

#include <span>

namespace fulmen::detail {

/// The commands that take a config, and the ones among them that add options of their own.
constexpr std::string_view kConfigCommands[] = {"fit",     "validate", "test",  "predict",
                                                "compare", "lr-find",  "export"};
constexpr std::span<const std::string_view> kCommandsWithOptions =
    std::span(kConfigCommands).last(3);

/// A command line, with its config files read.
struct Arguments {
  /// Empty when none was given.
  std::string command;
  /// The words after a command that takes no config.
  std::vector<std::string> operands;
  /// The `--output` of `fulmen report`.
  std::optional<std::string> output;
  /// Files and options, merged in the order given.
  Node config;
  std::vector<std::filesystem::path> config_files;
  /// A config that can be read only once.
  std::optional<std::string> piped_config;
  bool print_config = false;
  /// Set when help was asked for: a class, a section, or "" for the overview.
  std::optional<std::string> help_topic;
};

/// Throws InputError.
Arguments parse_arguments(const std::vector<std::string>& words);

}  // namespace fulmen::detail
