#pragma once

#include <fulmen/cli/config.h>

namespace fulmen::detail {

/// The option that `validate`, `test` and `predict` add.
struct UntrainedOptions {
  bool allow_untrained = false;

  void describe(Schema& schema);
};

/// Throws OptionError if the command would use random weights where trained ones must be meant: to
/// predict, or to score beside a run that has a checkpoint. `module` is as the config has built it.
void refuse_random_weights(const std::string& command, const Config& config, const Module& module);

}  // namespace fulmen::detail
