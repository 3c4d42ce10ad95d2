#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace fulmen::detail {

/// The parameters and buffers that the patterns name, by themselves or through a module that holds
/// them. A batch norm's go together. A pattern that matches nothing gets a warning about `option`.
std::vector<at::Tensor> tensors_named_by(const torch::nn::Module& model,
                                         const std::vector<std::string>& patterns,
                                         std::string_view option, bool with_batch_norm = false);

}  // namespace fulmen::detail
