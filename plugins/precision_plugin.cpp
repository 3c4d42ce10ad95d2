#include <fulmen/core/console.h>
#include <fulmen/plugins/precision_plugin.h>
#include <fulmen/plugins/stepper.h>

namespace fulmen {
namespace {

// One word must be enough to go from 16 bits to 32, so what only 16 bits need is set aside.
AmpOptions without_16_bit_settings(AmpOptions options) {
  if (options.dtype || options.loss_scale) {
    note("note: float32 training does not use amp.dtype or amp.loss_scale.");
  }
  options.dtype.reset();
  options.loss_scale.reset();
  return options;
}

}  // namespace

PrecisionPlugin::PrecisionPlugin(std::optional<at::ScalarType> autocast_dtype,
                                 const AmpOptions& options)
    : autocast_dtype_(options.enabled ? autocast_dtype : std::nullopt),
      stepper_(std::make_unique<detail::Stepper>(
          detail::scaler_settings(checked(options, "amp"), autocast_dtype_ == at::kHalf),
          options.max_consecutive_skips)) {
  // Now, rather than once a loader's thread may be using the dispatcher.
  if (autocast_dtype_) detail::install_widening();
}

PrecisionPlugin::~PrecisionPlugin() = default;

double PrecisionPlugin::loss_scale() const { return stepper_->loss_scale(); }
State PrecisionPlugin::state_dict() const { return stepper_->state_dict(); }
void PrecisionPlugin::load_state_dict(const State& state) { stepper_->load_state_dict(state); }

detail::Stepper& detail::stepper_of(PrecisionPlugin& plugin) { return *plugin.stepper_; }

FullPrecision::FullPrecision(const Options& options)
    : PrecisionPlugin(std::nullopt, without_16_bit_settings(options)) {}

}  // namespace fulmen
