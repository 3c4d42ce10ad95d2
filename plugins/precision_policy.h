#pragma once

#include <fulmen/plugins/amp_options.h>
#include <fulmen/precision/grad_scaler.h>
#include <fulmen/precision/master_weights.h>

namespace fulmen::detail {

/// What a precision is, before AmpOptions tune it.
struct PrecisionPolicy {
  enum class Scale : uint8_t {
    /// None, and `loss_scale` is set aside with a note.
    never,
    /// None, unless `loss_scale` asks for one.
    off,
    dynamic,
    dynamic_for_float16,
  };

  at::ScalarType compute_type() const { return autocast.value_or(weights.value_or(at::kFloat)); }
  bool has_16_bit_weights() const { return weights && c10::isReducedFloatingType(*weights); }

  std::string name = "32-true";
  /// The type that the model and floating-point inputs are cast to, if any.
  std::optional<at::ScalarType> weights;
  /// The type that forward passes are autocast to, if any.
  std::optional<at::ScalarType> autocast;
  bool keep_batchnorm_fp32 = false;
  bool master_weights = false;
  Scale scale = Scale::never;
  bool float8 = false;
};

/// A policy with its options applied.
struct PrecisionSettings {
  /// Throws OptionError for a combination that makes no sense, and notes what goes unused.
  PrecisionSettings(PrecisionPolicy policy, const AmpOptions& options);

  bool has_16_bit_weights() const {
    return cast.weights && c10::isReducedFloatingType(*cast.weights);
  }
  /// The settings in effect, for people.
  std::string table() const;

  std::string name;
  std::optional<at::ScalarType> autocast;
  bool cuda_rules = false;
  bool float8 = false;
  std::vector<std::string> fp8_exclude;
  bool cures_overflows = true;
  CastOptions cast;
  ScalerSettings scaler;
  int64_t max_consecutive_skips;
};

}  // namespace fulmen::detail
