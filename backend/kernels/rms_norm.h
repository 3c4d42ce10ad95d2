#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// `at::rms_norm` over the last dimension of a float32 tensor, in one pass each way. See
/// fast_kernels.h.
at::Tensor fast_rms_norm(const at::Tensor& input, const std::vector<int64_t>& shape,
                         const std::optional<at::Tensor>& weight, std::optional<double> epsilon);

/// The same for float32 or bfloat16, computed in float32. The result is of `type`, and so is what
/// is kept for the backward pass. `weight` may be undefined.
at::Tensor rms_norm_as(at::ScalarType type, const at::Tensor& input, const at::Tensor& weight,
                       double epsilon);

}  // namespace fulmen::detail
