#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/autocast_mode.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/interception.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/backend/kernels/gemm.h>
#include <fulmen/backend/kernels/linear.h>
#include <fulmen/backend/kernels/products.h>
#include <fulmen/backend/kernels/rederived.h>
#include <fulmen/backend/kernels/second_derivative.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/backend/linear_layers.h>

namespace fulmen::detail {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

at::Tensor rows_as(at::ScalarType type, const at::Tensor& tensor) {
  return converted(tensor.reshape({-1, tensor.size(-1)}), type);
}

// Scaled, and in the type of its factors.
at::Tensor low_rank_rows(const at::Tensor& rows, const at::Tensor& matrix, double scaling) {
  const at::Tensor right = converted(matrix, rows.scalar_type());
  return sum_of_products(rows.scalar_type(), {{rows, right}}, {}, static_cast<float>(scaling));
}

struct FusedLinear : torch::autograd::Function<FusedLinear> {
  // The places of the operands, which are saved in this order too.
  enum Place : uint8_t { kInput, kWeight, kBias, kA, kB, kOwnInput, kLowRank, kRoundedWeight };

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const OptionalTensor& bias,
                            const OptionalTensor& a, const OptionalTensor& b,
                            const OptionalTensor& own_input, double scaling, at::ScalarType type) {
    const at::Tensor rows = rows_as(type, input);
    const at::Tensor matrix = converted(weight, type);
    std::vector<Product> products = {{rows, matrix.t()}};
    at::Tensor own_rows;
    at::Tensor low_rank;
    if (a && b) {
      if (own_input) own_rows = rows_as(type, *own_input);
      low_rank = low_rank_rows(own_input ? own_rows : rows, a->t(), scaling);
      products.push_back({low_rank, converted(*b, type).t()});
    }
    const bool needs_rows = weight.requires_grad() || (a && !own_input);
    const bool is_rederived =
        input._version() == 0 && rederiver_of(input.grad_fn().get()) != nullptr;
    const at::Tensor none;
    context->save_for_backward({needs_rows && !is_rederived ? rows : none, weight,
                                bias.value_or(none), a.value_or(none), b.value_or(none), own_rows,
                                low_rank, weight.requires_grad() ? matrix : none});
    context->saved_data["scaling"] = scaling;
    context->saved_data["sizes"] = input.sizes();
    context->saved_data["type"] = input.scalar_type();
    at::DimVector sizes(input.sizes());
    sizes.back() = weight.size(0);
    return at::_unsafe_view(sum_of_products(type, products, bias.value_or(none)), sizes);
  }

  // As LibTorch's operations, for a second derivative.
  static std::vector<at::Tensor> plain_gradients(const std::vector<at::Tensor>& in,
                                                 const at::Tensor& upstream, double scaling) {
    const at::ScalarType type = upstream.scalar_type();
    const auto narrow = [&](const at::Tensor& own) { return own.defined() ? own.to(type) : own; };
    return differentiable_gradients(in, upstream, [&](const auto& own) {
      at::Tensor result = at::linear(narrow(own[kInput]), narrow(own[kWeight]), narrow(own[kBias]));
      if (!own[kA].defined()) return result;
      const at::Tensor input = narrow(own[own[kOwnInput].defined() ? kOwnInput : kInput]);
      return result + at::linear(at::linear(input, narrow(own[kA])) * scaling, narrow(own[kB]));
    });
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    std::vector<at::Tensor> saved = context->get_saved_variables();
    const double scaling = context->saved_data["scaling"].toDouble();
    const std::vector<int64_t> sizes = context->saved_data["sizes"].toIntVector();
    const at::ScalarType input_type = context->saved_data["type"].toScalarType();
    const at::ScalarType type = upstreams.front().scalar_type();
    // Autograd numbers only the operands that are there.
    const auto edge_of = [&](Place place) {
      return std::count_if(saved.begin() + 1, saved.begin() + place,
                           std::mem_fn(&at::Tensor::defined)) +
             1;
    };
    const auto wants = [&](Place place) {
      return saved[place].defined() && context->needs_input_grad(edge_of(place));
    };
    torch::autograd::Node* source =
        torch::autograd::get_current_node()->next_edge(0).function.get();
    const bool has_own_input = saved[kOwnInput].defined();
    const bool reads_rows = wants(kWeight) || (wants(kA) && !has_own_input);
    if (const Rederive rederive = rederiver_of(source); reads_rows && !saved[kInput].defined())
      saved[kInput] = rows_as(type, rederive(*source));

    std::vector<at::Tensor> gradients(kOwnInput + 1);
    if (c10::GradMode::is_enabled()) {
      // No gradient depends on an input that was not saved.
      const at::Tensor rows = saved[kInput].defined() ? saved[kInput] : at::zeros(sizes);
      saved[kInput] = as_input(0, rows.reshape(sizes).to(input_type));
      if (has_own_input)
        saved[kOwnInput] =
            as_input(edge_of(kOwnInput), saved[kOwnInput].reshape(sizes).to(input_type));
      saved.resize(kOwnInput + 1);
      gradients = plain_gradients(saved, upstreams.front(), scaling);
      gradients.resize(kOwnInput + 3);
      return gradients;
    }

    const at::Tensor upstream = rows_as(type, upstreams.front()).contiguous();
    const auto gradient_of = [&](Place place, const at::Tensor& left, const at::Tensor& right) {
      if (wants(place))
        gradients[place] = sum_of_products(saved[place].scalar_type(), {{left.t(), right}});
    };
    std::vector<Product> for_input;
    if (saved[kA].defined()) {
      const at::Tensor low_rank = low_rank_rows(upstream, saved[kB], scaling);
      gradient_of(kA, low_rank, saved[has_own_input ? kOwnInput : kInput]);
      gradient_of(kB, upstream, saved[kLowRank]);
      for_input.push_back({low_rank, converted(saved[kA], type)});
    }
    if (wants(kOwnInput)) gradients[kOwnInput] = sum_of_products(input_type, for_input).view(sizes);
    if (has_own_input) for_input.clear();
    if (context->needs_input_grad(0)) {
      const at::Tensor& rounded = saved[kRoundedWeight];
      for_input.push_back(
          {upstream, rounded.defined() ? rounded : converted(saved[kWeight], type)});
      gradients[kInput] = at::_unsafe_view(sum_of_products(input_type, for_input), sizes);
    }
    gradient_of(kWeight, upstream, saved[kInput]);
    if (wants(kBias)) gradients[kBias] = column_sums(upstream).to(saved[kBias].scalar_type());
    gradients.resize(kOwnInput + 3);
    return gradients;
  }
};

// The type to multiply in, or nothing if the kernel does not take these operands.
std::optional<at::ScalarType> type_for(const std::vector<at::Tensor>& in) {
  const at::Tensor& input = in[FusedLinear::kInput];
  const at::Tensor& weight = in[FusedLinear::kWeight];
  const at::Tensor& bias = in[FusedLinear::kBias];
  const bool autocasts = at::autocast::is_autocast_enabled(c10::kCPU);
  const at::ScalarType type =
      autocasts ? at::autocast::get_autocast_dtype(c10::kCPU) : input.scalar_type();
  const auto suits = [&](const at::Tensor& tensor) {
    return !tensor.defined() || (is_plain(tensor) && (autocasts || tensor.scalar_type() == type));
  };
  const bool fits = weight.dim() == 2 && input.dim() > 0 && input.size(-1) == weight.size(1) &&
                    (!bias.defined() || bias.sizes().equals({weight.size(0)}));
  return fits && gemm_takes(type) && std::ranges::all_of(in, suits) ? std::optional(type)
                                                                    : std::nullopt;
}

}  // namespace

at::Tensor fast_linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                       const LowRankUpdate& update) {
  const std::vector<at::Tensor> operands = {input, weight, bias, update.a, update.b, update.input};
  if (!uses_fast_kernels() || !has_fast_gemm() ||
      c10::impl::tls_is_dispatch_key_included(kFloat8Key) || !type_for(operands))
    return {};
  static const Operation kOperation{.name = "linear", .kind = Operation::Kind::product};
  return run_fused(kOperation, operands, [&](const std::vector<at::Tensor>& in) {
    const std::optional<at::ScalarType> type = type_for(in);
    if (!type) return at::Tensor();
    const c10::impl::ExcludeDispatchKeyGuard in_own_types(c10::autocast_dispatch_keyset);
    const auto given = [&](size_t place) {
      return in[place].defined() ? OptionalTensor(in[place]) : std::nullopt;
    };
    ++fast_kernel_calls();
    return FusedLinear::apply(in[0], in[1], given(2), given(3), given(4), given(5), update.scaling,
                              *type);
  });
}

at::Tensor linear_if_faster(const at::Tensor& input, const at::Tensor& weight,
                            const at::Tensor& bias) {
  const bool is_large =
      weight.numel() >= 1 << 16 && (input.numel() >= 1 << 14 || input.numel() == input.size(-1));
  return is_large && !is_intercepted(weight) ? fast_linear(input, weight, bias) : at::Tensor();
}

}  // namespace fulmen::detail
