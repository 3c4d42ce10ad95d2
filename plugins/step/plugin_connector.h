#pragma once

#include <fulmen/plugins/precision_plugin.h>
#include <fulmen/plugins/step/diagnosis.h>
#include <fulmen/plugins/step/order_guard.h>

namespace fulmen::detail {

/// Calls a PrecisionPlugin, and holds it to its contract. The plugin starts afresh, and serves no
/// other loop while this lives.
class PluginConnector {
 public:
  PluginConnector(PrecisionPlugin& plugin, ManagedModel& model, OrderGuard& guard,
                  ErrorContext& errors);
  PluginConnector(const PluginConnector&) = delete;
  PluginConnector& operator=(const PluginConnector&) = delete;
  ~PluginConnector();

  /// The model must be attached by now.
  void convert_module();
  /// `original` is the same on the host. An input that float16 cannot hold is left as it is.
  at::Tensor convert_input(const std::string& name, const at::Tensor& input,
                           const at::Tensor& original) const;
  ForwardScope enter_forward(c10::Device device);
  /// Callbacks add their guards to each forward pass here, after the plugin's.
  void extend_forward(std::function<void(ForwardScope&)> enter) { enter_more_ = std::move(enter); }
  void after_step();

  /// For both passes. Turning them on registers them.
  void use_fast_kernels(bool on);
  bool has_fast_kernels() const { return has_fast_kernels_; }

  /// The layers that have overflowed. Another precision has no use for them.
  void save_float32_layers(State& checkpoint) const;
  void load_float32_layers(const State& checkpoint);

  ForwardWatch& watch() { return watch_; }
  Diagnosis& diagnosis() { return diagnosis_; }
  bool is_float16() const {
    const auto type =
        errors_.run(plugin_, "autocast_dtype", [this] { return plugin_.autocast_dtype(); });
    return type == at::kHalf || model_.masters().narrow_type() == at::kHalf;
  }
  Scaling& scaling() const { return plugin_.scaling(); }
  const PrecisionSettings& settings() const { return settings_of(plugin_); }

 private:
  friend class fulmen::PrecisionPlugin;

  PrecisionPlugin& plugin_;
  ManagedModel& model_;
  OrderGuard& guard_;
  ErrorContext& errors_;
  ForwardWatch watch_;
  Diagnosis diagnosis_{watch_};
  std::function<void(ForwardScope&)> enter_more_;
  bool has_fast_kernels_ = false;
  bool is_converting_ = false;
};

}  // namespace fulmen::detail
