#pragma once

#include <torch/nn/module.h>

namespace fulmen::detail {

/// Marks a layer whose weight is [in, out], such as Conv1D of `transformers`.
struct TransposedLinear : torch::nn::Module {
  using Module::Module;
};

}  // namespace fulmen::detail
