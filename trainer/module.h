#pragma once

#include <fulmen/core/error.h>
#include <fulmen/trainer/hooks.h>
#include <fulmen/trainer/optimizers.h>
#include <torch/nn/module.h>

namespace fulmen {

namespace detail {
class Run;
}

/// A model together with its steps. Checkpoints hold its parameters and buffers; override
/// `state_dict` and `load_state_dict` only for state beyond those.
class Module : public torch::nn::Module, public Hooks {
 public:
  // The steps run inside autocast. All but the first run in eval mode, without gradients.
  virtual Loss training_step(const Batch& batch, int64_t index) = 0;
  virtual void validation_step(const Batch& batch, int64_t index);
  virtual void test_step(const Batch& batch, int64_t index);
  virtual Batch predict_step(const Batch& batch, int64_t index);

  /// As in Lightning, the last step's gradients are dropped only after `training_step`. Return
  /// false if that does not read them: they are then dropped before it, which lowers the peak of
  /// memory.
  virtual bool reads_last_gradients() const { return true; }

  /// Called in each Trainer call, before anyone's `setup` hook: the place to build layers whose
  /// sizes come from the data.
  virtual void configure_for_data(const DataInfo& /*info*/) {}

  /// Not called when the config names an optimizer.
  virtual Optimizers configure_optimizers();
  /// The groups that an optimizer named in the config is built on. By default, one of everything.
  virtual std::vector<ParameterGroup> parameter_groups();

  /// The end of `on_before_optimizer_step`. By default it clips as the trainer's options say.
  virtual void configure_gradient_clipping(Context& context, Gradients& gradients);

  /// Does nothing outside a Trainer call, so that a step can also be called directly.
  void log(const std::string& name, const at::Tensor& value, const LogOptions& options = {});
  void log(const std::string& name, double value, const LogOptions& options = {});
  /// Adds a batch to the metric of this name, which is logged when the epoch ends. `metric` is a
  /// Metric, or a shared pointer to one.
  void log(const std::string& name, const auto& metric, const at::Tensor& preds,
           const at::Tensor& target, const LogOptions& options = {}) {
    if (context_ != nullptr) context_->log(name, metric, preds, target, options);
  }

  /// Throws outside a Trainer call.
  Context& context() const;

 private:
  friend class detail::Run;
  Context* context_ = nullptr;
};

namespace detail {

/// Whether it overrides `configure_gradient_clipping`.
bool has_own_clipping(const Module& module);

/// Thrown by a step that the module does not override.
class MissingStep : public InputError {
 public:
  MissingStep(const Module& module, std::string_view step);
};

}  // namespace detail
}  // namespace fulmen
