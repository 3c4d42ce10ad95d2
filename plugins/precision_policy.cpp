#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/precision_policy.h>

namespace fulmen::detail {
namespace {

constexpr double kLargestScale = std::numeric_limits<float>::max();
constexpr double kSmallestScale = std::numeric_limits<float>::min();

// The fixed scale that the options ask for, or none for a dynamic one.
std::optional<double> fixed_scale(const AmpOptions& options, bool dynamic_by_default) {
  if (!options.loss_scale) return dynamic_by_default ? std::nullopt : std::optional(1.0);
  if (lowercase(options.loss_scale->text()) == "dynamic") return std::nullopt;
  const auto scale = Node::scalar(options.loss_scale->text()).as_number();
  if (scale && *scale >= kSmallestScale && *scale <= kLargestScale) return scale;
  throw OptionError(
      "amp.loss_scale",
      fmt::format("must be 'dynamic' or a positive number that float32 can hold, not '{}'.",
                  options.loss_scale->text()));
}

ScalerSettings scaler_settings(const AmpOptions& options, bool dynamic_by_default) {
  ScalerSettings settings{
      .init_scale = options.init_scale,
      .growth_factor = options.growth_factor,
      .backoff_factor = options.backoff_factor,
      .growth_interval = options.growth_interval,
      .hysteresis = options.hysteresis,
      .min_scale = std::max(options.min_scale, kSmallestScale),
      .max_scale = std::min(options.max_scale.value_or(kLargestScale), kLargestScale)};
  if (const auto scale = fixed_scale(options, dynamic_by_default)) {
    if (settings != ScalerSettings()) {
      note(
          "note: this precision has no dynamic loss scale, so amp's scaler settings are not used.");
    }
    return {.dynamic = false, .init_scale = *scale};
  }
  if (settings.min_scale > settings.max_scale) {
    throw OptionError("amp.min_scale",
                      fmt::format("must be at most max_scale, {}.", settings.max_scale));
  }
  const double allowed = std::clamp(settings.init_scale, settings.min_scale, settings.max_scale);
  if (allowed != settings.init_scale && settings.init_scale != ScalerSettings().init_scale) {
    throw OptionError(
        "amp.init_scale",
        fmt::format(
            "must lie between min_scale ({}) and max_scale ({}). Change it, or move that limit.",
            settings.min_scale, settings.max_scale));
  }
  settings.init_scale = allowed;
  return settings;
}

std::string type_text(at::ScalarType type) {
  if (type == at::kBFloat16) return "bfloat16";
  return fmt::format("float{}", 8 * c10::elementSize(type));
}

void refuse_senseless(const PrecisionSettings& settings, const AmpOptions& options) {
  const auto refuse = [&](const std::string& option, std::string_view reason) {
    throw OptionError("amp." + option,
                      fmt::format("makes no sense under {}: {}.", settings.name, reason));
  };
  if (!settings.has_16_bit_weights() && options.master_weights.value_or(false)) {
    refuse(
        "master_weights",
        "the weights are not cast to 16 bits, so they are their own masters. Remove it, or use O2");
  }
  if (!settings.has_16_bit_weights() && options.keep_batchnorm_fp32) {
    refuse(
        "keep_batchnorm_fp32",
        "the model is not cast to 16 bits, so there is nothing to leave out. Remove it, or use O2");
  }
  if (options.stochastic_rounding == true && settings.cast.weights != at::kBFloat16) {
    refuse("stochastic_rounding", "it rounds bfloat16 weights. Remove it, or use bf16-true");
  }
  if (options.stochastic_rounding == true && settings.cast.master_weights) {
    refuse("stochastic_rounding",
           "master weights keep small updates already. Remove one of the two");
  }
}

}  // namespace

PrecisionSettings::PrecisionSettings(PrecisionPolicy policy, const AmpOptions& options)
    : max_consecutive_skips(options.max_consecutive_skips) {
  using Scale = PrecisionPolicy::Scale;
  AmpOptions wanted = checked(options, "amp");
  if (!wanted.enabled) {
    policy = {.name = "32-true (amp.enabled is false)"};
    wanted = {};
  }
  name = policy.name;
  autocast = policy.autocast;
  cast = {policy.weights, wanted.keep_batchnorm_fp32.value_or(policy.keep_batchnorm_fp32),
          wanted.master_weights.value_or(policy.master_weights)};

  // Changing the one word must be enough, so what this precision has no use for is only noted.
  if (wanted.dtype && (autocast || has_16_bit_weights())) {
    (autocast ? autocast : cast.weights) = wanted.dtype == "bfloat16" ? at::kBFloat16 : at::kHalf;
  } else if (wanted.dtype) {
    note(fmt::format("note: {} has no 16-bit type, so amp.dtype is not used.", name));
  }
  cast.stochastic_rounding =
      wanted.stochastic_rounding.value_or(cast.weights == at::kBFloat16 && !cast.master_weights);
  if (autocast || has_16_bit_weights()) {
    cast.keep_fp32 = wanted.keep_fp32;
  } else if (!wanted.keep_fp32.empty()) {
    note(fmt::format("note: {} has no 16-bit type, so amp.keep_fp32 is not used.", name));
  }
  cures_overflows = wanted.cure_overflows;
  cuda_rules = autocast && wanted.autocast_rules == "cuda";
  if (!autocast && wanted.autocast_rules == "cuda")
    note(fmt::format("note: {} has no autocast, so amp.autocast_rules is not used.", name));
  float8 = policy.float8;
  fp8_exclude = wanted.fp8_exclude;
  if (!float8 && !fp8_exclude.empty())
    note(fmt::format("note: {} has no fp8, so amp.fp8_exclude is not used.", name));
  if (policy.scale == Scale::never && wanted.loss_scale) {
    note(fmt::format("note: {} has no loss scale, so amp.loss_scale is not used.", name));
    wanted.loss_scale.reset();
  }
  refuse_senseless(*this, wanted);
  scaler = scaler_settings(
      wanted, policy.scale == Scale::dynamic ||
                  (policy.scale == Scale::dynamic_for_float16 && autocast == at::kHalf));
}

std::string PrecisionSettings::table() const {
  const auto yes_or_no = [this](bool value) -> std::string {
    if (!has_16_bit_weights()) return "n/a";
    return value ? "true" : "false";
  };
  std::string scale = scaler.init_scale == 1 ? "none" : fmt::format("{:g}", scaler.init_scale);
  if (scaler.dynamic) {
    scale = fmt::format("dynamic from {:g}; x{:g} after {} clean steps, x{:g} after {} overflow(s)",
                        scaler.init_scale, scaler.growth_factor, scaler.growth_interval,
                        scaler.backoff_factor, scaler.hysteresis);
  }
  std::string weights = cast.weights ? type_text(*cast.weights) : "not cast";
  std::string casts = autocast ? type_text(*autocast) : "off";
  if (!cast.keep_fp32.empty())
    (autocast ? casts : weights) +=
        fmt::format(", but float32 for {}", fmt::join(cast.keep_fp32, ", "));
  if (cast.stochastic_rounding) weights += ", rounded stochastically";
  if (cuda_rules) casts += ", by CUDA's rules";
  if (float8) casts += ", with linear layers in fp8";
  return detail::table({{"precision", name},
                        {"weights", weights},
                        {"autocast", casts},
                        {"keep_batchnorm_fp32", yes_or_no(cast.keep_batchnorm_fp32)},
                        {"master_weights", yes_or_no(cast.master_weights)},
                        {"loss_scale", scale}});
}

}  // namespace fulmen::detail
