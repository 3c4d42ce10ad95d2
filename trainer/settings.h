#pragma once

#include <fulmen/core/node.h>
#include <fulmen/trainer/run_options.h>
#include <fulmen/trainer/trainer_options.h>

#include <map>

namespace fulmen::detail {

/// A run's options by dotted name, as a checkpoint keeps them.
using Settings = std::map<std::string, std::string>;
/// The one that lists the run's config files, and is no option.
constexpr const char* kConfigFilesSetting = "config_files";

/// An object in a list goes by its class, so that adding one does not rename the others.
Settings settings_of(const Node& config);
/// Those of the call, and the Trainer's own.
Settings settings_of(const RunOptions& run, TrainerOptions options);

/// Notes each option that differs from the checkpoint's.
void report_changes(const Settings& saved, const Settings& present);

}  // namespace fulmen::detail
