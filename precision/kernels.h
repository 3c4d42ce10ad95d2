#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/precision/pending_scale.h>

#include <vector>

namespace fulmen::detail {

/// Multiplies dense tensors by `factor` in place and returns the 2-norm of each, in one pass.
/// Sums are in double and in a fixed order, so a norm is finite exactly when every value is, and
/// does not depend on the number of threads. A factor of 1 writes nothing.
std::vector<double> scale_and_measure(const std::vector<at::Tensor>& tensors, double factor);

/// The same without the norms, and so without waiting for a GPU.
void scale_all(const std::vector<at::Tensor>& tensors, double factor);

/// The same on a GPU, by a factor that is there.
void scale_all(const std::vector<at::Tensor>& tensors, const at::Tensor& factor);

/// Whether there are any, all real and dense, and all on the same GPU.
bool are_dense_on_one_gpu(const std::vector<at::Tensor>& tensors);

/// Copies each source into its target, in a few launches.
void copy_all(const std::vector<at::Tensor>& targets, const std::vector<at::Tensor>& sources);

/// The p-norm of each dense tensor, in float64, left on their device.
at::Tensor norms_on_device(const std::vector<at::Tensor>& tensors, double p = 2);

/// The norms that dense tensors would have, were they made float32 and scaled. It writes nothing.
std::vector<double> measure_as_scaled(const std::vector<at::Tensor>& tensors, double factor);

/// The p-norm of all tensors together, in double. `p` may be infinity.
double p_norm(const std::vector<at::Tensor>& tensors, double p);
at::Tensor p_norm_on_device(std::vector<at::Tensor> tensors, double p);

/// The 2-norm of all tensors together, from the norm of each.
double combined_norm(const std::vector<double>& norms);

}  // namespace fulmen::detail
