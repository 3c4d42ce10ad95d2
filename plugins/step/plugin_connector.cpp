#include <c10/core/GradMode.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/core/assignment.h>
#include <fulmen/plugins/step/plugin_connector.h>
#include <fulmen/precision/recompute.h>

namespace fulmen::detail {
namespace {

constexpr const char* kFloat32LayersKey = "float32_layers";

}  // namespace

PluginConnector::PluginConnector(PrecisionPlugin& plugin, ManagedModel& model, OrderGuard& guard,
                                 ErrorContext& errors)
    : plugin_(plugin), model_(model), guard_(guard), errors_(errors) {
  if (plugin.connector_ != nullptr)
    throw Error("this precision plugin already serves another loop. Give each loop its own.");
  plugin.connector_ = this;
  plugin.scaling_.reset();
}

PluginConnector::~PluginConnector() {
  if (plugin_.scaling_) plugin_.scaling_->leave_run();
  plugin_.connector_ = nullptr;
}

void PluginConnector::convert_module() {
  const Assignment converting(is_converting_, true);
  guard_.run(plugin_, "convert_module", [&] { plugin_.convert_module(model_.module()); });
  // It may have replaced layers.
  model_.list_parameters();
  const MasterWeights& masters = model_.masters();
  watch_.attach(model_.module(),
                (masters.narrow_type() ? masters.settings() : settings().cast).keep_fp32, masters,
                settings().cures_overflows);
}

at::Tensor PluginConnector::convert_input(const std::string& name, const at::Tensor& input,
                                          const at::Tensor& original) const {
  if (!errors_.run(plugin_, "converts_input", [&] { return plugin_.converts_input(name); }))
    return input;
  at::Tensor converted =
      errors_.run(plugin_, "convert_input", [&] { return plugin_.convert_input(input); });
  const bool overflows = converted.defined() && converted.scalar_type() == at::kHalf &&
                         settings().cures_overflows && original.is_cpu() &&
                         is_beyond_float16(original);
  return overflows ? input.to(at::kFloat) : converted;
}

ForwardScope PluginConnector::enter_forward(c10::Device device) {
  model_.masters().frozen().update();
  ForwardScope scope(device);
  scope.enter<Assignment<bool>>(uses_fast_kernels(), has_fast_kernels_);
  const bool had_gradients = c10::GradMode::is_enabled();
  guard_.run(plugin_, "enter_forward", [&] {
    plugin_.enter_forward(scope);
    if (c10::GradMode::is_enabled() == had_gradients) return;
    throw Error(errors_.text() + " has turned gradients on or off. Leave that to the trainer.");
  });
  watch_.enter(scope, diagnosis_.checks_for(device, watch_.is_float16(device)));
  if (enter_more_) enter_more_(scope);
  scope.enter<Assignment<std::function<ForwardScope()>>>(
      forward_scope_opener(), [this, device] { return enter_forward(device); });
  return scope;
}

void PluginConnector::save_float32_layers(State& checkpoint) const {
  if (const std::string names = watch_.float32_layers().names(); !names.empty())
    checkpoint.set_text(kFloat32LayersKey, names);
}

void PluginConnector::load_float32_layers(const State& checkpoint) {
  if (is_float16() && checkpoint.contains(kFloat32LayersKey))
    watch_.adopt(checkpoint.text(kFloat32LayersKey));
}

void PluginConnector::after_step() {
  guard_.run(plugin_, "after_step", [this] { plugin_.after_step(); });
}

void PluginConnector::use_fast_kernels(bool on) {
  if (on) install_fast_kernels();
  has_fast_kernels_ = on;
}

}  // namespace fulmen::detail
