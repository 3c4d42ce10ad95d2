#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/plugins/amp_options.h>

namespace fulmen {
namespace {

constexpr double kLargestScale = std::numeric_limits<float>::max();
constexpr double kSmallestScale = std::numeric_limits<float>::min();

// The fixed scale that the options ask for, or none for a dynamic one.
std::optional<double> fixed_scale(const AmpOptions& options, bool dynamic_by_default) {
  if (!options.enabled) return 1;
  if (!options.loss_scale) return dynamic_by_default ? std::nullopt : std::optional(1.0);
  if (detail::lowercase(*options.loss_scale) == "dynamic") return std::nullopt;
  const auto scale = detail::Node::scalar(*options.loss_scale).as_number();
  if (scale && *scale >= kSmallestScale && *scale <= kLargestScale) return scale;
  throw OptionError("amp.loss_scale",
                    fmt::format("must be 'dynamic' or a positive number that float32 can hold, "
                                "not '{}'.",
                                *options.loss_scale));
}

}  // namespace

void AmpOptions::describe(Schema& schema) {
  schema.field("enabled", enabled, "False trains in float32, whatever the precision says");
  schema.field("dtype", dtype, "The 16-bit type; by default the precision's")
      .one_of({"float16", "bfloat16"});
  schema.field("loss_scale", loss_scale,
               "'dynamic' or a fixed number; by default dynamic for float16, and otherwise 1");
  schema.field("init_scale", init_scale, "The first dynamic scale").above(0);
  schema.field("growth_factor", growth_factor, "Multiplies the scale after clean steps").above(1);
  schema.field("backoff_factor", backoff_factor, "Multiplies the scale after an overflow")
      .above(0)
      .below(1);
  schema.field("growth_interval", growth_interval, "Clean steps in a row before the scale grows")
      .min(1);
  schema.field("hysteresis", hysteresis, "Overflows since the last growth before the scale shrinks")
      .min(1);
  schema.field("min_scale", min_scale, "The scale's floor").above(0);
  schema.field("max_scale", max_scale, "The scale's ceiling").above(0);
  schema
      .field("max_consecutive_skips", max_consecutive_skips,
             "This many skipped steps in a row end the run")
      .min(1);
  for (const char* name : {"keep_batchnorm_fp32", "master_weights"}) {
    schema.unsupported(name, {}, "Weights stay in float32 in every supported precision.");
  }
}

detail::ScalerSettings detail::scaler_settings(const AmpOptions& options, bool dynamic_by_default) {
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
    throw OptionError("amp.init_scale", fmt::format("must lie between min_scale ({}) and max_scale "
                                                    "({}). Change it, or move that limit.",
                                                    settings.min_scale, settings.max_scale));
  }
  settings.init_scale = allowed;
  return settings;
}

}  // namespace fulmen
