#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

namespace torch::nn {
class Module;
}

namespace fulmen::detail {

/// What becomes of a batch norm's tensors, which its kernels want in one type.
enum class BatchNorms : uint8_t { apart, together, all_included };

/// The parameters and buffers that the patterns name, by themselves or through a module that holds
/// them. A pattern that matches nothing is refused, as a fault of `option`.
std::vector<at::Tensor> tensors_named_by(const torch::nn::Module& model,
                                         const std::vector<std::string>& patterns,
                                         std::string_view option,
                                         BatchNorms batch_norms = BatchNorms::together);
/// The same for `amp.keep_fp32`, which may also name the operations before the first layer.
std::vector<at::Tensor> kept_in_float32(const torch::nn::Module& model,
                                        std::vector<std::string> patterns, BatchNorms batch_norms);

/// The parameters and buffers of all batch norms.
std::vector<at::Tensor> tensors_of_batch_norms(const torch::nn::Module& model);

}  // namespace fulmen::detail
