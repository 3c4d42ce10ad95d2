#pragma once

#include <torch/nn/modules/batchnorm.h>

namespace fulmen::detail {

/// `norm(input)`, plus `shortcut` if that is defined, then ReLU if asked for. In training on
/// channels-last images, it takes two passes over memory in each direction instead of up to five.
at::Tensor fused_batch_norm(torch::nn::BatchNorm2dImpl& norm, const at::Tensor& input,
                            const at::Tensor& shortcut, bool with_relu);

}  // namespace fulmen::detail
