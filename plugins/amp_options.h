#pragma once

#include <fulmen/core/schema.h>
#include <fulmen/precision/grad_scaler.h>

namespace fulmen {

/// Tunes a precision: the `amp:` section of a config.
struct AmpOptions {
  bool enabled = true;
  /// "float16" or "bfloat16". Unset, the precision decides.
  std::optional<std::string> dtype;
  /// "dynamic", or a fixed scale such as "128". Unset, it is dynamic for float16 and 1 otherwise.
  std::optional<std::string> loss_scale;
  double init_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  int64_t growth_interval = 2000;
  int64_t hysteresis = 1;
  double min_scale = 1;
  std::optional<double> max_scale;
  int64_t max_consecutive_skips = 50;

  void describe(Schema& schema);
  bool operator==(const AmpOptions&) const = default;
};

namespace detail {

/// Notes any scaler settings that the resulting scale does not use.
ScalerSettings scaler_settings(const AmpOptions& options, bool dynamic_by_default);

}  // namespace detail
}  // namespace fulmen
