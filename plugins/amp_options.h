#pragma once

#include <fulmen/core/schema.h>

namespace fulmen {

/// A fixed scale such as 128, or "dynamic".
class LossScale {
 public:
  // NOLINTBEGIN(google-explicit-constructor): `.loss_scale = 128` should just work.
  LossScale(double fixed) : text_(detail::Codec<double>::write(fixed).text) {}
  LossScale(const char* text) : text_(text) {}
  LossScale(std::string text) : text_(std::move(text)) {}
  // NOLINTEND(google-explicit-constructor)

  const std::string& text() const { return text_; }
  bool operator==(const LossScale&) const = default;

 private:
  std::string text_;
};

template <>
struct detail::Codec<LossScale> {
  static std::string name() { return Codec<std::string>::name(); }
  static LossScale read(const Node& node) { return Codec<std::string>::read(node); }
  static Node write(const LossScale& scale) { return Codec<std::string>::write(scale.text()); }
};

/// Tunes a precision: the `amp:` section of a config.
struct AmpOptions {
  bool enabled = true;
  /// "float16" or "bfloat16". Unset, the precision decides.
  std::optional<std::string> dtype;
  /// Unset, the precision decides.
  std::optional<LossScale> loss_scale;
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
  /// Unset, it is on for bfloat16 weights without masters.
  std::optional<bool> stochastic_rounding;
  /// Names of tensors and modules, or patterns such as "*.inv_freq".
  std::vector<std::string> keep_fp32;
  /// "native" for the device's own lists of operations, or "cuda" for CUDA's on a CPU too.
  std::string autocast_rules = "native";
  /// Layers that `fp8-mixed` leaves in bfloat16, named as in `keep_fp32`.
  std::vector<std::string> fp8_exclude;
  /// Whether a layer whose forward pass overflows float16 goes on in float32.
  bool cure_overflows = true;

  void describe(Schema& schema);
  bool operator==(const AmpOptions&) const = default;
};

}  // namespace fulmen
