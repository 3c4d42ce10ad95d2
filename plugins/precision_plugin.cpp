#include <fulmen/plugins/precisions.h>
#include <fulmen/plugins/step/plugin_connector.h>
#include <fulmen/precision/autocast.h>

namespace fulmen {

PrecisionPlugin::PrecisionPlugin(const detail::PrecisionPolicy& policy, const AmpOptions& options)
    : settings_(policy, options) {}

PrecisionPlugin::~PrecisionPlugin() = default;

const detail::PrecisionSettings& detail::settings_of(const PrecisionPlugin& plugin) {
  return plugin.settings_;
}

void PrecisionPlugin::enter_forward(ForwardScope& scope) {
  scope.enter<AutocastGuard>(scope.device().type(), autocast_dtype());
}

std::optional<at::ScalarType> PrecisionPlugin::autocast_dtype() const { return settings_.autocast; }

at::Tensor PrecisionPlugin::convert_input(const at::Tensor& input) const {
  const auto& type =
      (connector_ != nullptr ? connector_->model_.masters().settings() : settings_.cast).weights;
  return type && input.defined() && input.is_floating_point() ? input.to(*type) : input;
}

void PrecisionPlugin::cast_module(torch::nn::Module& module, const CastOptions& options) {
  if (connector_ == nullptr || !connector_->is_converting_) {
    throw Error(detail::class_name(typeid(*this)) +
                " calls cast_module outside a run's convert_module. Call it there.");
  }
  connector_->model_.masters().cast(module, options);
}

std::unique_ptr<LossScaler> PrecisionPlugin::make_grad_scaler() const {
  if (!settings_.scaler.scales()) return nullptr;
  return std::make_unique<detail::GradScaler>(settings_.scaler);
}

detail::Scaling& PrecisionPlugin::scaling() const {
  if (scaling_) return *scaling_;
  detail::ErrorContext* errors = connector_ != nullptr ? &connector_->errors_ : nullptr;
  const auto make = [this] { return make_loss_scaler(); };
  scaling_ = std::make_unique<detail::Scaling>(
      errors != nullptr ? errors->run(*this, "make_loss_scaler", make) : make(), errors);
  return *scaling_;
}

double PrecisionPlugin::loss_scale() const { return scaling().scale(); }

FullPrecision::FullPrecision(const Options& options)
    : PrecisionPlugin(detail::policy_of("32-true"), options) {}

HalfPrecision::HalfPrecision(const Options& options)
    : PrecisionPlugin(detail::policy_of("16-true"), options) {}

bool HalfPrecision::converts_input(const std::string& name) const {
  return name != "y" || !cast_options().weights;
}

}  // namespace fulmen
