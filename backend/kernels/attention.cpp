#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <fulmen/backend/kernels/attention.h>
#include <fulmen/backend/kernels/attention_heads.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/second_derivative.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

namespace fulmen::detail {
namespace {

// Up to this many weights in a head, dropout is left to LibTorch, which holds them all. A seeded
// run then drops the same weights as in Python.
constexpr int64_t kMostWeightsForPlainDropout = int64_t{256} * 256;

at::Tensor plain_attention(const AttentionOperands& operands, const std::vector<at::Tensor>& in) {
  const auto for_each_query = [&](const at::Tensor& tensor) {
    return tensor.to(at::kFloat).repeat_interleave(in[0].size(1) / tensor.size(1), 1);
  };
  at::Tensor scores = in[0].to(at::kFloat).matmul(for_each_query(in[1]).mT()) * operands.scale;
  const at::Tensor mask =
      operands.is_causal ? at::ones(scores.sizes().slice(2), at::kBool).tril() : operands.mask;
  if (mask.defined())
    scores = mask.is_floating_point() ? scores + mask : scores.where(mask, -HUGE_VAL);
  at::Tensor weights = at::_safe_softmax(scores, -1);
  if (operands.dropout > 0) weights = weights * dropout_factors(operands);
  return weights.matmul(for_each_query(in[2])).to(in[0].scalar_type());
}

struct Attention : torch::autograd::Function<Attention> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const AttentionOperands& operands) {
    context->save_for_backward({query, key, value, operands.mask});
    context->saved_data["options"] =
        std::tuple(operands.is_causal, operands.scale, operands.dropout, operands.seed);
    // LibTorch's layouts, since the caller may take a view of the result.
    at::Tensor output =
        operands.dropout == 0 && value.size(3) == query.size(3)
            ? with_channels_touching(at::empty_like(query))
            : query.new_empty({query.size(0), query.size(1), query.size(2), value.size(3)});
    attend(operands, output);
    return output;
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const auto [is_causal, scale, dropout, seed] =
        context->saved_data["options"].to<std::tuple<bool, double, double, int64_t>>();
    const AttentionOperands operands{saved[0],  saved[1], saved[2], saved[3],
                                     is_causal, scale,    dropout,  seed};
    if (c10::GradMode::is_enabled()) {
      const auto gradients =
          differentiable_gradients({saved[0], saved[1], saved[2]}, upstreams.front(),
                                   [&](const auto& in) { return plain_attention(operands, in); });
      return {gradients[0], gradients[1], gradients[2], {}};
    }
    const auto gradients = attend_backward(operands, with_channels_touching(upstreams.front()));
    return {gradients[0], gradients[1], gradients[2], {}};
  }
};

bool have_fitting_shapes(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         bool enable_gqa) {
  for (const at::Tensor* tensor : {&query, &key, &value}) {
    if (!is_plain(*tensor) || tensor->dim() != 4 || tensor->dtype() != query.dtype() ||
        tensor->size(0) != query.size(0) || tensor->stride(3) != 1 ||
        (enable_gqa ? query.size(1) % tensor->size(1) != 0 : query.size(1) != tensor->size(1)))
      return false;
  }
  return key.size(3) == query.size(3) && key.size(2) == value.size(2);
}

// Undefined if the kernel cannot take it. One that needs a gradient is quadratic in any case.
at::Tensor expanded_mask(const at::Tensor& mask, const at::Tensor& query, int64_t keys) {
  const std::array sizes{query.size(0), query.size(1), query.size(2), keys};
  const bool is_boolean =
      mask.scalar_type() == at::kBool && mask.is_cpu() && mask.layout() == at::kStrided;
  const bool is_additive = is_plain(mask) && !mask.requires_grad() &&
                           (mask.dtype() == at::kFloat || mask.dtype() == query.dtype());
  if ((!is_boolean && !is_additive) || mask.dim() < 2 || mask.size(-1) != keys ||
      !at::is_expandable_to(mask.sizes(), sizes))
    return {};
  return with_channels_touching(is_boolean ? mask : mask.to(at::kFloat)).expand(sizes);
}

}  // namespace

at::Tensor fast_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                          std::optional<double> scale, bool enable_gqa) {
  if (!have_fitting_shapes(query, key, value, enable_gqa)) return {};
  const bool drops_here =
      dropout > 0 && dropout < 1 && query.size(2) * key.size(2) > kMostWeightsForPlainDropout;
  if (dropout != 0 && !drops_here) return {};
  AttentionOperands operands{
      query, key, value, {}, is_causal, scale.value_or(1 / std::sqrt(query.size(3))), dropout};
  if (mask && mask->defined()) {
    operands.mask = expanded_mask(*mask, query, key.size(2));
    if (is_causal || !operands.mask.defined()) return {};
  }
  if (drops_here) operands.seed = at::empty({}, at::kLong).random_().item<int64_t>();
  return Attention::apply(query, key, value, operands);
}

}  // namespace fulmen::detail
