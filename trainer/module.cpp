#include <fmt/format.h>
#include <fulmen/core/overrides.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/module.h>

namespace fulmen {

detail::MissingStep::MissingStep(const Module& module, std::string_view step)
    : InputError(fmt::format("{} has no {}. Override it to run this stage.",
                             class_name(typeid(module)), step)) {}

void Module::validation_step(const Batch& /*batch*/, int64_t /*index*/) {
  throw detail::MissingStep(*this, "validation_step");
}

void Module::test_step(const Batch& /*batch*/, int64_t /*index*/) {
  throw detail::MissingStep(*this, "test_step");
}

Batch Module::predict_step(const Batch& /*batch*/, int64_t /*index*/) {
  throw detail::MissingStep(*this, "predict_step");
}

Optimizers Module::configure_optimizers() {
  throw InputError(
      fmt::format("{} has no optimizer. Add an 'optimizer' section to the config, or override "
                  "configure_optimizers.",
                  detail::class_name(typeid(*this))));
}

std::vector<ParameterGroup> Module::parameter_groups() { return {{parameters()}}; }

void Module::configure_gradient_clipping(Context& context, Gradients& gradients) {
  const double threshold = context.gradient_clip_val(gradients.optimizer_index());
  if (threshold == 0) return;
  if (context.options().gradient_clip_algorithm == "value") {
    gradients.clip_by_value(threshold);
  } else {
    gradients.clip_by_norm(threshold, context.options().gradient_clip_norm_type);
  }
}

void Module::log(const std::string& name, const at::Tensor& value, const LogOptions& options) {
  if (context_ != nullptr) context_->log(name, value, options);
}

void Module::log(const std::string& name, double value, const LogOptions& options) {
  if (context_ != nullptr) context_->log(name, value, options);
}

Context& Module::context() const {
  if (context_ == nullptr) {
    throw Error("Module::context() was called outside a Trainer call. Use it in steps and hooks.");
  }
  return *context_;
}

bool detail::has_own_clipping(const Module& module) {
  struct PlainModule : Module {
    Loss training_step(const Batch& /*batch*/, int64_t /*index*/) override { return {}; }
  };
  return overrides<Module>(module, PlainModule(), &Module::configure_gradient_clipping);
}

}  // namespace fulmen
