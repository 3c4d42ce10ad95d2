#pragma once

#include <fulmen/cli/experiment.h>

namespace fulmen::detail {

struct PredictOptions {
  std::optional<std::filesystem::path> output;

  void describe(Schema& schema);
};

/// `fulmen predict`: writes a table as it goes, or else keeps the tensors and saves those.
void predict(Experiment& experiment, const PredictOptions& own);

}  // namespace fulmen::detail
