#pragma once

#include <fulmen/core/state.h>

#include <filesystem>
#include <optional>

// LoRA's adapters among a checkpoint's weights.
namespace fulmen::detail {

/// Kept as text beside the weights, so that they can be exported without their config.
struct LoraLayout {
  double alpha = 0;
  double dropout = 0;
  /// Maps each adapted layer's name to whether its weight is [in, out].
  std::map<std::string, bool> layers;
  std::vector<std::string> saved_modules;

  State to_state() const;
};

/// Nothing for weights without adapters.
std::optional<LoraLayout> lora_layout_of(const State& weights);

at::Tensor merged_weight(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b,
                         double alpha, bool is_transposed);
State without_adapters(State weights);
/// The weights of the model as it was before it had adapters, with those added in.
State with_adapters_merged(State weights);

}  // namespace fulmen::detail
