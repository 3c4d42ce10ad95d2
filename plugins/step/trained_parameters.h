#pragma once

#include <fulmen/precision/gradients.h>

namespace torch::nn {
class Module;
}
namespace torch::optim {
class Optimizer;
}

namespace fulmen::detail {

/// The tensors that an optimizer updates, each once, named as in `model`.
/// A tensor that a group lists twice is removed from it, since it would be stepped twice:
/// LibTorch's `parameters()` repeats a shared tensor.
std::vector<NamedParameter> trained_parameters(const torch::nn::Module& model,
                                               torch::optim::Optimizer& optimizer,
                                               size_t optimizer_index);

/// Whether the optimizer still holds exactly these tensors.
bool trains_exactly(const torch::optim::Optimizer& optimizer,
                    const std::vector<NamedParameter>& parameters);

std::vector<NamedParameter> parameters_of(const torch::nn::Module& model);
std::vector<at::Tensor> buffers_of(const torch::nn::Module& model);

}  // namespace fulmen::detail
