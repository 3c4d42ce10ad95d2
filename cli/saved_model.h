#pragma once

#include <fulmen/cli/config.h>
#include <fulmen/cli/predictor.h>

namespace fulmen::detail {

/// A checkpoint, and what its config says about predicting. All that is about training, logs, files
/// and other processes is left out.
struct SavedModel {
  using MakeModule = std::function<std::unique_ptr<Module>()>;

  /// `make` may be empty. Throws InputError.
  static SavedModel open(const Predictor::Source& source, const Catalog& catalog,
                         const Catalog& built_in, const Overrides& overrides, MakeModule make);

  FoundCheckpoint checkpoint;
  Config config;
  RunOptions run;
  MakeModule make_module;
};

}  // namespace fulmen::detail
