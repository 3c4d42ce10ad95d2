#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// The tensors and options of a batch norm that is in training.
struct BatchNormOperands {
  at::Tensor weight, bias, running_mean, running_var;
  double momentum;
  double epsilon;
};

/// `at::batch_norm` of channels-last images, plus `shortcut` if that is defined, then ReLU if asked
/// for. It takes two passes over memory in each direction instead of up to five. See
/// fast_kernels.h.
at::Tensor fast_batch_norm(const at::Tensor& input, const BatchNormOperands& norm,
                           const at::Tensor& shortcut, bool with_relu);

}  // namespace fulmen::detail
