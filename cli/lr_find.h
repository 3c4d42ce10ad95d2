#pragma once

#include <fulmen/cli/config.h>

namespace fulmen::detail {

/// The options of `fulmen lr-find`, which are those of Lightning's `Tuner.lr_find`.
struct LrFindOptions {
  double min_lr = 1e-8;
  double max_lr = 1;
  int64_t num_training = 100;
  std::string mode = "exponential";
  std::optional<double> early_stop_threshold = 4.0;

  void describe(Schema& schema);
};

/// Trains at a rising rate, and reports where the loss fell fastest. Every rank calls it.
void find_learning_rate(Config config, const LrFindOptions& options);

}  // namespace fulmen::detail
