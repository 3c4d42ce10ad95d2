#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace fulmen::detail {

/// The tensors that stay in float32 when the model is cast to 16 bits: those that a pattern names,
/// by their own name or by that of a module around them, and perhaps those of batch norm. Warns of
/// a pattern that matches nothing.
std::vector<at::Tensor> float32_tensors(const torch::nn::Module& model,
                                        const std::vector<std::string>& patterns,
                                        bool with_batch_norm);

}  // namespace fulmen::detail
