#pragma once

#include <fulmen/core/schema.h>

namespace fulmen {

/// Tunes a precision: the `amp:` section of a config.
struct AmpOptions {
  bool enabled = true;
  /// "float16" or "bfloat16". Unset, the precision decides.
  std::optional<std::string> dtype;
  /// "dynamic", or a fixed scale such as "128". Unset, the precision decides.
  std::optional<std::string> loss_scale;
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
  int64_t hysteresis = 1;
  double min_scale = 1;
  std::optional<double> max_scale;
  int64_t max_consecutive_skips = 50;
  std::optional<bool> keep_batchnorm_fp32;
  std::optional<bool> master_weights;
  bool stochastic_rounding = false;

  void describe(Schema& schema);
  bool operator==(const AmpOptions&) const = default;
};

}  // namespace fulmen
