#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fulmen/backend/interception.h>
#include <fulmen/backend/kernels/activations.h>
#include <fulmen/backend/kernels/exponential.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/rederived.h>
#include <fulmen/backend/kernels/second_derivative.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fulmen::detail {
namespace {

// Each activation is x times a gate between 0 and 1.
enum class Activation : uint8_t { gelu, gelu_tanh, silu };

struct Gate {
  float value;
  float slope;
};

template <Activation activation>
[[gnu::always_inline]] inline Gate gate_at(float x) {
  if constexpr (activation == Activation::silu) {
    const float value = 1 / (1 + exponential(-x));
    return {value, value * (1 - value)};
  } else if constexpr (activation == Activation::gelu_tanh) {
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

template <Activation activation>
[[gnu::always_inline]] inline float slope_at(float x) {
  return gate_at<activation>(x).value + x * gate_at<activation>(x).slope;
}

template <class... Others>
bool can_map(const at::Tensor& first, const Others&... others) {
  return vector_code() != VectorCode::portable && is_plain(first) && is_flat(first) &&
         ((is_plain(others) && others.dtype() == first.dtype() && same_layout(others, first)) &&
          ...);
}

// The tensors of `compute(x...)`, which gives `count` values for the inputs' at each place.
template <size_t count, class... Others>
std::array<at::Tensor, count> map_to_several(const auto& compute, const at::Tensor& first,
                                             const Others&... others) {
  std::array<at::Tensor, count> results;
  if (!can_map(first, others...)) return results;
  std::array<FlatValues, count> targets;
  for (size_t which = 0; which < count; ++which)
    targets[which] = FlatValues(results[which] = at::empty_like(first));
  const auto one_block = [&](size_t start, size_t size, const auto*... x) {
    alignas(64) std::array<std::array<float, Float32Block::kSize>, count> spare;
    const auto room = [&](size_t which) {
      const FlatValues target = targets[which].from(start);
      return target.is_narrow() ? spare[which].data() : static_cast<float*>(target.data);
    };
    vectorized([=, y = room(0), z = room(count - 1)] {
#pragma GCC ivdep
      for (size_t i = 0; i < size; ++i) {
        if constexpr (count == 1) {
          y[i] = compute(x[i]...);
        } else {
          const auto [one, other] = compute(x[i]...);
          y[i] = one;
          z[i] = other;
        }
      }
    });
    for (size_t which = 0; which < count && targets[0].is_narrow(); ++which)
      round_activations(room(which), targets[which].from(start), size);
  };
  const auto over_blocks = [&](const auto... inputs) {
    at::parallel_for(0, first.numel(), 8192, [&](size_t begin, size_t end) {
      for (size_t start = begin; start < end; start += Float32Block::kSize) {
        const size_t size = std::min(Float32Block::kSize, end - start);
        one_block(start, size, Float32Block(inputs.from(start), size).data()...);
      }
    });
  };
  over_blocks(FlatValues::to_read(first), FlatValues::to_read(others)...);
  return results;
}

at::Tensor map_values(const auto& compute, const auto&... inputs) {
  return map_to_several<1>(compute, inputs...).front();
}

template <Activation activation>
at::Tensor activate(const at::Tensor& input) {
  return map_values([](float x) { return x * gate_at<activation>(x).value; }, input);
}

template <Activation activation>
at::Tensor differentiate(const at::Tensor& upstream, const at::Tensor& input) {
  return map_values([](float dy, float x) { return dy * slope_at<activation>(x); }, upstream,
                    input);
}

struct Swiglu : torch::autograd::Function<Swiglu> {
  static at::Tensor times_silu(const at::Tensor& gate, const at::Tensor& value) {
    return map_values([](float x, float v) { return x * gate_at<Activation::silu>(x).value * v; },
                      gate, value);
  }

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& gate,
                            const at::Tensor& value) {
    context->save_for_backward({gate, value});
    return times_silu(gate, value);
  }

  static at::Tensor result(torch::autograd::AutogradContext& context) {
    const std::vector<at::Tensor> saved = context.get_saved_variables();
    return times_silu(saved[0], saved[1]);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    if (c10::GradMode::is_enabled()) {
      return differentiable_gradients(saved, upstreams.front(),
                                      [](const auto& in) { return at::silu(in[0]) * in[1]; });
    }
    const at::Tensor upstream = upstreams.front().contiguous();
    const auto both = [](float dy, float x, float v) {
      const Gate gate = gate_at<Activation::silu>(x);
      return std::pair(dy * v * (gate.value + x * gate.slope), dy * x * gate.value);
    };
    const auto [for_gate, for_value] = map_to_several<2>(both, upstream, saved[0], saved[1]);
    return {for_gate, for_value};
  }
};

}  // namespace

at::Tensor fast_gelu(const at::Tensor& input, std::string_view approximate) {
  if (approximate == "tanh") return activate<Activation::gelu_tanh>(input);
  return approximate == "none" ? activate<Activation::gelu>(input) : at::Tensor();
}

at::Tensor fast_gelu_backward(const at::Tensor& upstream, const at::Tensor& input,
                              std::string_view approximate) {
  if (approximate == "tanh") return differentiate<Activation::gelu_tanh>(upstream, input);
  return approximate == "none" ? differentiate<Activation::gelu>(upstream, input) : at::Tensor();
}

at::Tensor fast_silu(const at::Tensor& input) { return activate<Activation::silu>(input); }

at::Tensor fast_silu_backward(const at::Tensor& upstream, const at::Tensor& input) {
  return differentiate<Activation::silu>(upstream, input);
}

Rederive swiglu_rederiver(const torch::autograd::Node* node) { return rederiver_for<Swiglu>(node); }

at::Tensor fast_swiglu(const at::Tensor& gate, const at::Tensor& value) {
  if (!can_map(gate, value) || !gate.is_contiguous()) return {};
  static const Operation kOperation{.name = "silu and mul"};
  return run_fused(kOperation, {gate, value},
                   [](const auto& in) { return Swiglu::apply(in[0], in[1]); });
}

}  // namespace fulmen::detail
