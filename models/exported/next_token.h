#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/models/exported/generation_config.h>

namespace fulmen::detail {

/// The decoder's tokens so far.
struct Decoded {
  std::vector<int64_t> tokens;
  /// How many of them were given.
  int64_t given = 0;
  /// How many there may be in the end.
  int64_t most = 0;
};

/// Chooses from a vector of logits as `generate` does. Throws Error if they are not numbers.
int64_t next_token(const at::Tensor& logits, const Decoded& text, const GenerationConfig& config);

}  // namespace fulmen::detail
