#include <ATen/Parallel.h>
#include <fulmen/kernels/exponential.h>
#include <fulmen/kernels/flat_values.h>
#include <fulmen/kernels/vector_code.h>
#include <fulmen/models/fused_gelu.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fulmen::detail {
namespace {

// GELU is x times a gate between 0 and 1.
struct Gate {
  float value;
  float slope;
};

template <bool with_tanh>
[[gnu::always_inline]] inline Gate gate_at(float x) {
  if constexpr (with_tanh) {
    // (1 + tanh(u)) / 2 is the logistic function of 2u.
    constexpr float kTwiceFactor = 1.59576912F;
    const float value = 1 / (1 + exponential(-kTwiceFactor * x * (1 + 0.044715F * x * x)));
    return {value, value * (1 - value) * kTwiceFactor * (1 + 3 * 0.044715F * x * x)};
  } else {
    // Formula 7.1.26 of Abramowitz and Stegun for erf, which is good to 1.5e-7.
    const float t = 1 / (1 + 0.3275911F * 0.70710678F * std::abs(x));
    const float series =
        t * (0.254829592F +
             t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    const float bell = exponential(-0.5F * x * x);
    const float tail = 0.5F * series * bell;
    return {x < 0 ? tail : 1 - tail, 0.39894228F * bell};
  }
}

// The backward pass writes over `upstream`, which is still in the cache.
template <bool with_tanh, bool backward>
at::Tensor run_gelu(const at::Tensor& input, const at::Tensor& upstream) {
  at::Tensor result = backward ? upstream : at::empty_like(input);
  const FlatValues inputs(input);
  const FlatValues upstreams = backward ? FlatValues(upstream) : FlatValues();
  const FlatValues results(result);
  at::parallel_for(0, input.numel(), 8192, [&](size_t begin, size_t end) {
    for (size_t start = begin; start < end; start += Float32Block::kSize) {
      const size_t count = std::min(Float32Block::kSize, end - start);
      Float32Block in(inputs.from(start), count);
      Float32Block up(upstreams.from(start), count);
      Float32Block out(results.from(start), count, Float32Block::Use::write_only);
      vectorized([count, x = in.data(), gradient = up.data(), y = out.data()] {
#pragma omp simd
        for (size_t i = 0; i < count; ++i) {
          const float value = gate_at<with_tanh>(x[i]).value;
          y[i] = backward ? gradient[i] * (value + x[i] * gate_at<with_tanh>(x[i]).slope)
                          : x[i] * value;
        }
      });
      out.write_back();
    }
  });
  return result;
}

template <bool with_tanh>
struct FusedGelu : torch::autograd::Function<FusedGelu<with_tanh>> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input) {
    context->save_for_backward({input});
    return run_gelu<with_tanh, false>(input, {});
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstream) {
    const at::Tensor input = context->get_saved_variables().front();
    // Only ATen's can be differentiated again.
    if (c10::GradMode::is_enabled())
      return {at::gelu_backward(upstream.front(), input, with_tanh ? "tanh" : "none")};
    return {run_gelu<with_tanh, true>(input, upstream.front().contiguous())};
  }
};

}  // namespace

at::Tensor fused_gelu(const at::Tensor& input, bool with_tanh) {
  if (vector_code() == VectorCode::portable || !is_flat(input) || !input.is_contiguous())
    return at::gelu(input, with_tanh ? "tanh" : "none");
  return with_tanh ? FusedGelu<true>::apply(input) : FusedGelu<false>::apply(input);
}

}  // namespace fulmen::detail
