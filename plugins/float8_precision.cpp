#include <fulmen/core/console.h>
#include <fulmen/plugins/float8_precision.h>
#include <fulmen/plugins/precisions.h>
#include <fulmen/precision/float8.h>
#include <fulmen/precision/named_tensors.h>
#include <torch/nn/module.h>

#include <algorithm>

namespace fulmen {

Float8Precision::Float8Precision(const Options& options)
    : Float8Precision(detail::policy_of("fp8-mixed"), options) {}

Float8Precision::Float8Precision(const detail::PrecisionPolicy& policy, const Options& options)
    : NativeAmp(policy, options) {
  detail::install_float8();
}

void Float8Precision::convert_module(torch::nn::Module& module) {
  const detail::PrecisionSettings& settings = detail::settings_of(*this);
  if (!settings.float8) return;
  const std::vector<at::Tensor> excluded =
      detail::tensors_named_by(module, settings.fp8_exclude, "amp.fp8_exclude");
  weights_ = module.parameters();
  std::erase_if(weights_, [&](const at::Tensor& weight) {
    return weight.dim() != 2 || weight.layout() != at::kStrided || !weight.is_floating_point() ||
           std::ranges::any_of(excluded, [&](const auto& other) { return other.is_same(weight); });
  });
  if (weights_.empty()) warn("the model has no linear layer for fp8, so this run is bf16-mixed.");
}

void Float8Precision::enter_forward(ForwardScope& scope) {
  NativeAmp::enter_forward(scope);
  detail::enter_float8(scope, weights_);
}

}  // namespace fulmen
