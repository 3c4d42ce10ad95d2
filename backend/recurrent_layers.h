#pragma once

#include <c10/core/ScalarType.h>

#include <initializer_list>

// Autocast runs cuDNN's recurrent layers in float16, whichever type it is set to. bfloat16 has no
// loss scale to make up for float16's range, so under it they stay in float32.
namespace fulmen::detail {

inline constexpr std::initializer_list<const char*> kRecurrentLayers = {
    "gru.data",      "gru.input",      "lstm.data",     "lstm.input",
    "rnn_relu.data", "rnn_relu.input", "rnn_tanh.data", "rnn_tanh.input"};

inline c10::ScalarType type_of_recurrent_layers(c10::ScalarType autocast) {
  return autocast == c10::kHalf ? c10::kHalf : c10::kFloat;
}

/// Adds that rule to CUDA's autocast.
void install_recurrent_rule();

}  // namespace fulmen::detail
