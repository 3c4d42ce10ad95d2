#pragma once

#include <fulmen/cli/arguments.h>
#include <fulmen/cli/config.h>
#include <fulmen/cli/predictor.h>

namespace fulmen::detail {

/// A checkpoint, and what its config says about predicting. All that is about training, logs, files
/// and other processes is left out.
struct SavedModel {
  using MakeModule = std::function<std::unique_ptr<Module>()>;

  /// What a Predictor was given. `make` may be empty.
  struct Request {
    Catalog catalog;
    Arguments overrides;
    MakeModule make;
  };

  /// "last" and "best" look for runs like the `earlier` one's, which may be null. Throws
  /// InputError.
  static SavedModel open(const Predictor::Source& source, const Request& request,
                         const Catalog& built_in, const Node* earlier);

  FoundCheckpoint checkpoint;
  Config config;
  RunOptions run;
  MakeModule make_module;
  /// Its run's model, data and root, as a config.
  Node lineage;
};

}  // namespace fulmen::detail
