#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// `at::rms_norm` over the last dimension of a float32 tensor, in one pass each way. See
/// fast_kernels.h.
at::Tensor fast_rms_norm(const at::Tensor& input, const std::vector<int64_t>& shape,
                         const std::optional<at::Tensor>& weight, std::optional<double> epsilon);

}  // namespace fulmen::detail
