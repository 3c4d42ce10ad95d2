#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/rms_norm.h>
#include <fulmen/backend/kernels/second_derivative.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

namespace fulmen::detail {
namespace {

// The weight's gradient is summed within each chunk first, so the order is the same on any number
// of threads.
constexpr int64_t kRowsInChunk = 32;

int64_t chunks_in(const at::Tensor& input) {
  return (input.numel() / input.size(-1) - 1) / kRowsInChunk + 1;
}

// Calls `work(offset, chunk, factor)` for each row. The factor makes its root mean square 1.
void for_each_normalized_row(const at::Tensor& input, double epsilon, const auto& work) {
  const int64_t width = input.size(-1);
  const float* x = input.const_data_ptr<float>();
  at::parallel_for(0, chunks_in(input), 1, [&](int64_t begin, int64_t end) {
    vectorized([=, last = std::min(end * kRowsInChunk, input.numel() / width)] {
      for (int64_t row = begin * kRowsInChunk; row < last; ++row) {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = row * width; i < (row + 1) * width; ++i) squares += x[i] * x[i];
        work(row * width, row / kRowsInChunk,
             1 / std::sqrt(squares / static_cast<float>(width) + static_cast<float>(epsilon)));
      }
    });
  });
}

struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, double epsilon) {
    context->save_for_backward({input, weight});
    context->saved_data["epsilon"] = epsilon;
    at::Tensor output = at::empty_like(input);
    for_each_normalized_row(input, epsilon,
                            [width = input.size(-1), x = input.const_data_ptr<float>(),
                             w = weight.const_data_ptr<float>(), y = output.data_ptr<float>()](
                                int64_t offset, int64_t /*chunk*/, float factor) {
#pragma omp simd
                              for (int64_t i = 0; i < width; ++i)
                                y[offset + i] = x[offset + i] * factor * w[i];
                            });
    return output;
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const double epsilon = context->saved_data["epsilon"].toDouble();
    if (c10::GradMode::is_enabled()) {
      const auto gradients = differentiable_gradients(saved, upstreams[0], [&](const auto& in) {
        return in[0] * (in[0].square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt() * in[1];
      });
      return {gradients[0], gradients[1], {}};
    }
    const at::Tensor& input = saved[0];
    const at::Tensor upstream = upstreams.front().contiguous();
    const at::Tensor for_input = at::empty_like(input);
    const at::Tensor for_weight = input.new_zeros({chunks_in(input), input.size(-1)});
    for_each_normalized_row(
        input, epsilon,
        [width = input.size(-1), x = input.const_data_ptr<float>(),
         w = saved[1].const_data_ptr<float>(), dy = upstream.const_data_ptr<float>(),
         dx = for_input.data_ptr<float>(),
         dw = for_weight.data_ptr<float>()](int64_t offset, int64_t chunk, float factor) {
          float along = 0;
#pragma omp simd reduction(+ : along)
          for (int64_t i = 0; i < width; ++i) along += dy[offset + i] * w[i] * x[offset + i];
          const float trend = along * factor / static_cast<float>(width);
#pragma omp simd
          for (int64_t i = 0; i < width; ++i) {
            const float normalized = x[offset + i] * factor;
            dx[offset + i] = (dy[offset + i] * w[i] - normalized * trend) * factor;
            dw[chunk * width + i] += dy[offset + i] * normalized;
          }
        });
    return {for_input, for_weight.sum(0), {}};
  }
};

}  // namespace

at::Tensor fast_rms_norm(const at::Tensor& input, const std::vector<int64_t>& shape,
                         const std::optional<at::Tensor>& weight, std::optional<double> epsilon) {
  const auto suits = [&](const at::Tensor& tensor) {
    return is_plain_float32(tensor) && tensor.is_contiguous() && tensor.dim() > 0 &&
           shape == std::vector{tensor.size(-1)};
  };
  if (!suits(input)) return {};
  const at::Tensor gain = weight && weight->defined() ? *weight : input.new_ones(shape);
  if (!suits(gain) || gain.dim() != 1) return {};
  return RmsNorm::apply(input, gain, epsilon.value_or(std::numeric_limits<float>::epsilon()));
}

}  // namespace fulmen::detail
