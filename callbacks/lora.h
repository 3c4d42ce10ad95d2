#pragma once

#include <fulmen/trainer/callback.h>
#include <torch/nn/module.h>

namespace fulmen {

namespace detail {

struct LoraAdapter {
  std::string name;
  const torch::nn::Module* layer;
  at::Tensor weight, a, b;
  /// Whether `weight` is [in, out].
  bool is_transposed;
  double scaling;
  double dropout;
  /// In the first step: how often the model has read `weight`, and how often as this layer.
  int64_t reads = 0, uses = 0;
};

}  // namespace detail

/// The names are those of peft's LoraConfig.
struct LoraOptions {
  std::vector<std::string> target_modules;
  int64_t r = 8;
  double lora_alpha = 8;
  double lora_dropout = 0;
  std::vector<std::string> modules_to_save;
  bool fan_in_fan_out = false;
  std::optional<std::string> task_type;

  void describe(Schema& schema);
};

/// Freezes the model, and trains a low-rank adapter beside each of the named linear layers.
/// The adapters apply in a Trainer's steps. To use the model by itself afterwards, call `merge`.
class Lora : public Callback {
 public:
  using Options = LoraOptions;
  explicit Lora(const Options& options);

  /// Adds each adapter to its layer's weight, and sets the adapter to zero.
  void merge();

  void setup(Context& context, Stage stage) override;
  void teardown(Context& /*context*/, Stage /*stage*/) override { context_ = nullptr; }
  void on_load_checkpoint(Context& context, State& checkpoint) override;
  void enter_forward(ForwardScope& scope) override;
  void on_before_backward(Context& context, const Loss& loss) override;
  State weights_to_save() const override;

 private:
  void add_adapter(const std::string& name, torch::nn::Module& layer);

  Options options_;
  std::vector<detail::LoraAdapter> adapters_;
  std::vector<std::string> saved_modules_;
  Context* context_ = nullptr;
  bool is_checked_ = false;
};

}  // namespace fulmen
