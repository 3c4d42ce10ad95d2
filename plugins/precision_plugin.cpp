#include <fulmen/plugins/precision_plugin.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/plugins/stepper.h>
#include <fulmen/precision/operand_casts.h>
#include <fulmen/precision/widening.h>

namespace fulmen {

PrecisionPlugin::PrecisionPlugin(const detail::PrecisionPolicy& policy, const AmpOptions& options)
    : stepper_(std::make_unique<detail::Stepper>(detail::PrecisionSettings(policy, options))) {
  // Now, rather than once a loader's thread may be using the dispatcher.
  const detail::PrecisionSettings& settings = stepper_->settings();
  if (settings.autocast || settings.has_16_bit_weights()) detail::install_widening();
  if (settings.has_16_bit_weights())
    detail::install_operand_casts(/*with_layers=*/!settings.cast.keep_fp32.empty());
}

PrecisionPlugin::~PrecisionPlugin() = default;

std::optional<at::ScalarType> PrecisionPlugin::autocast_dtype() const {
  return stepper_->settings().autocast;
}

at::Tensor PrecisionPlugin::convert_input(const at::Tensor& input) const {
  const std::optional<at::ScalarType>& type = stepper_->settings().cast.weights;
  return type && input.defined() && input.is_floating_point() ? input.to(*type) : input;
}

double PrecisionPlugin::loss_scale() const { return stepper_->loss_scale(); }
State PrecisionPlugin::state_dict() const { return stepper_->state_dict(); }
void PrecisionPlugin::load_state_dict(const State& state) { stepper_->load_state_dict(state); }

detail::Stepper& detail::stepper_of(PrecisionPlugin& plugin) { return *plugin.stepper_; }

FullPrecision::FullPrecision(const Options& options)
    : PrecisionPlugin(detail::policy_of("32-true"), options) {}

HalfPrecision::HalfPrecision(const Options& options)
    : PrecisionPlugin(detail::policy_of("16-true"), options) {}

}  // namespace fulmen
