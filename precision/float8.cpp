#include <ATen/autocast_mode.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/mm.h>
#include <fulmen/backend/linear_layers.h>
#include <fulmen/backend/shared_storage.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/error.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/float8.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>
#include <unordered_set>

namespace fulmen::detail {
namespace {

using Storages = std::unordered_set<const void*>;
thread_local Storages float8_weights;

// The true values are `values / scale`.
struct Quantized {
  Quantized transposed() const { return {values.t(), scale}; }
  // Exact, since either 16-bit type holds every fp8 value.
  Quantized as(at::ScalarType type) const { return {values.to(type), scale}; }

  at::Tensor values;
  /// float64, on the same device.
  at::Tensor scale;
};

template <class Float8>
Quantized quantized(const at::Tensor& tensor) {
  constexpr double kSmallestMaximum = 1e-12;
  const auto limit = static_cast<double>(std::numeric_limits<Float8>::max());
  at::Tensor largest = tensor.new_zeros({}, at::kDouble);
  if (tensor.numel() > 0) {
    const auto [low, high] = at::aminmax(tensor);
    largest = low.neg().maximum(high).to(at::kDouble);
  }
  // The cast would turn an infinity into 448. A NaN scale spreads to every result instead.
  const at::Tensor scale =
      largest.mul(0).add_(limit).div_(largest.clamp_min(kSmallestMaximum)).to(at::kFloat);
  const at::Tensor scaled = tensor.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  return {scaled.mul_(scale).clamp_(-limit, limit).to(c10::CppTypeToScalarType<Float8>::value),
          scale.to(at::kDouble)};
}

// LibTorch's own fp8 product is seven times slower on a CPU. This one also sums in float32, and
// rounds once, after the scales.
at::Tensor product(const Quantized& left, const Quantized& right) {
  const at::Tensor factor = left.scale.mul(right.scale).reciprocal_();
  if (factor.is_cpu()) {
    return at::addmm(left.values.new_zeros({}), left.values, right.values, /*beta=*/0,
                     /*alpha=*/factor.item<double>());
  }
  // To read the factor would be a wait.
  return at::mm(left.values, right.values, at::kFloat).mul_(factor).to(left.values.scalar_type());
}

struct Float8Linear : torch::autograd::Function<Float8Linear> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight) {
    const Quantized x = quantized<c10::Float8_e4m3fn>(input);
    const Quantized w = quantized<c10::Float8_e4m3fn>(weight);
    context->save_for_backward({x.values, w.values});
    context->saved_data["input_scale"] = x.scale;
    context->saved_data["weight_scale"] = w.scale;
    return product(x.as(input.scalar_type()), w.as(input.scalar_type()).transposed());
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 torch::autograd::variable_list results) {
    if (c10::GradMode::is_enabled()) {
      throw Error(
          "a linear layer in fp8 has no second derivative. List it in amp.fp8_exclude, or use "
          "bf16-mixed.");
    }
    const at::ScalarType type = results.front().scalar_type();
    const AutocastGuard no_autocast(results.front().device().type(), std::nullopt);
    const torch::autograd::variable_list saved = context->get_saved_variables();
    const Quantized x{saved[0], context->saved_data["input_scale"].toTensor()};
    const Quantized w{saved[1], context->saved_data["weight_scale"].toTensor()};
    const Quantized gradient = quantized<c10::Float8_e5m2>(results.front()).as(type);
    return {
        context->needs_input_grad(0) ? product(gradient, w.as(type)) : at::Tensor(),
        context->needs_input_grad(1) ? product(gradient.transposed(), x.as(type)) : at::Tensor()};
  }
};

at::Tensor layer_in_float8(const LinearCall& call) {
  const c10::DeviceType device = call.matrix.device().type();
  if (!float8_weights.contains(storage_of(call.matrix)) || call.input.numel() == 0 ||
      !at::autocast::is_autocast_enabled(device))
    return call.usual();
  const at::ScalarType type = at::autocast::get_autocast_dtype(device);
  const at::Tensor weight = call.weight();
  const at::Tensor result = float8_linear(call.input.to(type), weight);
  return call.bias.defined() ? result + call.bias.to(type) : result;
}

}  // namespace

at::Tensor float8_linear(const at::Tensor& input, const at::Tensor& weight) {
  const AutocastGuard no_autocast(weight.device().type(), std::nullopt);
  std::vector<int64_t> sizes = input.sizes().vec();
  sizes.back() = weight.size(0);
  return Float8Linear::apply(input.reshape({-1, input.size(-1)}), weight).view(sizes);
}

void install_float8() { static const LinearKernels<kFloat8Key, layer_in_float8> kKernels; }

void enter_float8(ForwardScope& scope, const std::vector<at::Tensor>& weights) {
  // By memory, since a layer passes a transposed view of its weight, or a part of it.
  Storages storages;
  for (const at::Tensor& weight : weights) storages.insert(storage_of(weight));
  scope.enter<Assignment<Storages>>(float8_weights, std::move(storages));
  scope.enter<DispatchKeyScope>(kFloat8Key);
}

}  // namespace fulmen::detail
