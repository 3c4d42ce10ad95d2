#pragma once

#include <fulmen/cli/catalog.h>
#include <fulmen/core/node.h>

// What LightningCLI's files hold beyond the options that fulmen shares with it.
namespace fulmen::detail {

/// For a file with sections such as `fit:` and `test:`, the one for the command. Any other file is
/// returned as it is. If there is no command yet, the file may name it.
Node section_for_command(Node file, std::string& command);

/// Reads `trainer: trainer.yaml` and the like. `value` is that of the option with this dotted name,
/// or the whole config.
void read_sub_configs(Node& value, const std::string& name = "");

/// Takes out of the `trainer` section, with a warning, Lightning's classes that change no result
/// and that the catalog lacks. A profiler becomes the one of fulmen's that is most like it.
void leave_out_lightning_classes(Node& trainer, const Catalog& catalog);

}  // namespace fulmen::detail
