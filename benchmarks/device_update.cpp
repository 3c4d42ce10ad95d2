// The unscale, the clip and the update on a device, beside a plain copy of as many bytes.
#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fulmen/optim/adam.h>
#include <torch/nn/module.h>

#include "cases.h"

namespace fulmen::bench {
namespace {

// The check reads the gradient. AdamW reads and writes it, the weight and two averages.
constexpr int64_t kValuesMovedPerWeight = 9;

// `item` waits for the device. Many runs hide that wait, and the first one's launch.
double seconds_per_run(int64_t runs, const std::function<void()>& run, const at::Tensor& written) {
  run();
  written[0].item();
  const Clock::time_point start = Clock::now();
  for (int64_t count = 0; count < runs; ++count) run();
  written[0].item();
  return seconds_since(start) / static_cast<double>(runs);
}

}  // namespace

void time_device_update(const std::string& accelerator, const std::string& kernels, int64_t tensors,
                        int64_t size, int64_t runs) {
  const at::TensorOptions there = at::device(c10::Device(accelerator));
  torch::nn::Module model;
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> gradients;
  for (int64_t index = 0; index < tensors; ++index) {
    weights.push_back(model.register_parameter(std::to_string(index), at::ones({size}, there)));
    gradients.push_back(at::linspace(-1, 1, size, there));
  }
  AdamW adam(weights);
  detail::BuiltinOptimizer& optimizer = adam;
  optimizer.use_kernels(kernels == "cuda" ? detail::Kernels::cuda : detail::Kernels::aten);
  for (size_t index = 0; index < weights.size(); ++index)
    weights[index].mutable_grad() = gradients[index];
  const auto check_on_device =
      kernels == "cuda" ? detail::check_finite_and_norm_cuda : detail::check_finite_and_norm;
  const double update = seconds_per_run(
      runs,
      [&] {
        // A rehearsal has only the CPU's kernels.
        if (there.device().is_cpu()) return optimizer.update_all(nullptr, {}, nullptr, true);
        const detail::DeviceGradStats device_stats =
            check_on_device(gradients, /*unscale=*/1, /*max_norm=*/1);
        optimizer.update_all(nullptr, {}, &device_stats, /*keeps_gradients=*/true);
      },
      weights.back());

  const at::Tensor from = at::ones({tensors * size * kValuesMovedPerWeight / 2}, there);
  const at::Tensor to = at::empty_like(from);
  const double copy = seconds_per_run(runs, [&] { to.copy_(from); }, to);
  fmt::print("{{\"seconds\": {}, \"share_of_copy\": {}, \"weight\": {}}}\n", update, copy / update,
             weights.back()[0].item<double>());
}

}  // namespace fulmen::bench
