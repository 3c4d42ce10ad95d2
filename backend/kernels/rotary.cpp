#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/rotary.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fulmen::detail {
namespace {

// The result has the heads of a position side by side, as the linear layers around it have them.
at::Tensor rotated(at::ScalarType type, const at::Tensor& given, const at::Tensor& cos,
                   const at::Tensor& sin, bool is_transposed) {
  const at::Tensor x = given.transpose(1, 2).contiguous();
  const at::Tensor result = x.new_empty(x.sizes(), type);
  const int64_t length = x.size(1);
  const int64_t half = x.size(3) / 2;
  const int64_t width = x.size(2) * x.size(3);
  const FlatValues from = FlatValues::to_read(x);
  const FlatValues to(result);
  // The transposed rotation takes each sine from the other half, and with the other sign.
  const int64_t shift = is_transposed ? half : 0;
  const float sign = is_transposed ? 1 : -1;
  at::parallel_for(0, x.size(0) * length, 32, [&](int64_t begin, int64_t end) {
    std::vector<float> spare(2 * width);
    for (int64_t token = begin; token < end; ++token) {
      const auto row_of = [&](const at::Tensor& table) {
        return table.const_data_ptr<float>() + token / length * table.stride(0) +
               token % length * table.stride(2);
      };
      const FlatValues source = from.from(token * width);
      const FlatValues target = to.from(token * width);
      float* in = source.is_narrow() ? spare.data() : static_cast<float*>(source.data);
      float* out = target.is_narrow() ? &spare[width] : static_cast<float*>(target.data);
      if (source.is_narrow()) widen_values(source, in, width);
      vectorized([=, c = row_of(cos), s = row_of(sin)] {
        for (int64_t head = 0; head < width; head += 2 * half) {
#pragma omp simd
          for (int64_t i = 0; i < half; ++i) {
            const float first = in[head + i];
            const float second = in[head + half + i];
            out[head + i] = first * c[i] + sign * second * s[shift + i];
            out[head + half + i] = second * c[half + i] - sign * first * s[half - shift + i];
          }
        }
      });
      if (target.is_narrow()) round_activations(out, target, width);
    }
  });
  return result.transpose(1, 2).variable_data();
}

// It is linear, so its backward pass is itself, transposed.
struct Rotation : torch::autograd::Function<Rotation> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x,
                            const at::Tensor& cos, const at::Tensor& sin, at::ScalarType type,
                            bool is_transposed) {
    context->save_for_backward({cos, sin});
    context->saved_data["type"] = x.scalar_type();
    context->saved_data["is_transposed"] = is_transposed;
    return rotated(type, x, cos, sin, is_transposed);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    return {apply(upstreams.front(), saved[0], saved[1], context->saved_data["type"].toScalarType(),
                  !context->saved_data["is_transposed"].toBool()),
            {},
            {},
            {},
            {}};
  }
};

}  // namespace

at::Tensor rotary_embedding_as(at::ScalarType type, const at::Tensor& x, const at::Tensor& cos,
                               const at::Tensor& sin) {
  if (!is_plain(x) || x.dim() != 4 || x.size(3) % 2 != 0) return {};
  const std::array sizes{x.size(0), int64_t{1}, x.size(2), x.size(3)};
  for (const at::Tensor& table : {cos, sin}) {
    if (!is_plain(table) || table.requires_grad() || table.dim() == 0 ||
        table.size(-1) != x.size(3) || !at::is_expandable_to(table.sizes(), sizes))
      return {};
  }
  const auto as_table = [&](const at::Tensor& table) {
    return converted(table, at::kFloat).contiguous().expand(sizes);
  };
  return Rotation::apply(x, as_table(cos), as_table(sin), type, /*is_transposed=*/false);
}

}  // namespace fulmen::detail
