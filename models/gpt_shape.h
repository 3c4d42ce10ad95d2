#pragma once

#include <cstdint>
#include <string>

namespace fulmen::detail {

/// All that decides a GPT's layers.
struct GptShape {
  int64_t vocab_size = 256;
  int64_t n_positions = 64;
  int64_t n_layer = 4;
  int64_t n_head = 4;
  int64_t n_embd = 128;
  /// The width of each block's MLP.
  int64_t n_inner = 0;
  double layer_norm_epsilon = 1e-5;
  std::string activation = "gelu_new";
  bool bias = true;
  double dropout = 0;
};

}  // namespace fulmen::detail
