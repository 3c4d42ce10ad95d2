#pragma once

#include <fulmen/core/schema.h>

namespace fulmen::detail {

/// The options of `fulmen compare`.
struct CompareOptions {
  std::vector<std::string> precisions = {"32-true", "16-mixed", "bf16-mixed"};
  int64_t seeds = 1;
  double tolerance = 0.02;
  std::optional<std::string> metric;
  std::optional<std::string> mode;
  bool layers = false;
  int64_t batches = 4;

  void describe(Schema& schema);
};

/// Takes the options of `fulmen compare` out of the top level of a config.
CompareOptions take_compare_options(Node& tree);

}  // namespace fulmen::detail
