#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/rederived.h>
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

// Shows rows of any type as float32. It belongs to one thread.
class RowView {
 public:
  RowView(const at::Tensor& rows, int64_t width)
      : values_(FlatValues::to_read(rows)),
        width_(width),
        spare_(values_.is_narrow() ? width : 0) {}

  const float* read(int64_t row) {
    if (values_.is_narrow()) widen_values(values_.from(row * width_), spare_.data(), width_);
    return room(row);
  }
  /// Where to put a row's values, before `store`.
  float* room(int64_t row) {
    return values_.is_narrow() ? spare_.data()
                               : static_cast<float*>(values_.from(row * width_).data);
  }
  void store(int64_t row) {
    if (values_.is_narrow()) round_activations(spare_.data(), values_.from(row * width_), width_);
  }

 private:
  FlatValues values_;
  int64_t width_;
  std::vector<float> spare_;
};

// Calls `work(row, views...)` for each row, with a view of each tensor.
void for_each_row_of(const auto& work, const at::Tensor& first, const auto&... others) {
  const int64_t width = first.size(-1);
  at::parallel_for(0, chunks_in(first), 1, [&](int64_t begin, int64_t end) {
    const int64_t last = std::min(end * kRowsInChunk, first.numel() / width);
    [&](auto... views) {
      for (int64_t row = begin * kRowsInChunk; row < last; ++row) work(row, views...);
    }(RowView(first, width), RowView(others, width)...);
  });
}

// It saves the normalized rows, and the factors that have made them so.
struct RmsNorm : torch::autograd::Function<RmsNorm> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, double epsilon, at::ScalarType type) {
    const int64_t width = input.size(-1);
    at::Tensor output = input.new_empty(input.sizes(), type);
    const at::Tensor normalized = at::empty_like(output);
    const at::Tensor factors = weight.new_empty({input.numel() / width});
    const auto work = [=, w = weight.const_data_ptr<float>(), factor = factors.data_ptr<float>()](
                          int64_t row, RowView& in, RowView& kept, RowView& out) {
      vectorized([=, x = in.read(row), unit = kept.room(row), y = out.room(row)] {
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < width; ++i) squares += x[i] * x[i];
        const float own = factor[row] =
            1 / std::sqrt(squares / static_cast<float>(width) + static_cast<float>(epsilon));
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) y[i] = (unit[i] = x[i] * own) * w[i];
      });
      kept.store(row);
      out.store(row);
    };
    for_each_row_of(work, input, normalized, output);
    context->save_for_backward({normalized, weight, factors});
    context->saved_data["options"] = std::tuple(epsilon, input.scalar_type());
    return output;
  }

  static at::Tensor result(torch::autograd::AutogradContext& context) {
    const std::vector<at::Tensor> saved = context.get_saved_variables();
    at::Tensor output = at::empty_like(saved[0]);
    const auto work = [width = output.size(-1), w = saved[1].const_data_ptr<float>()](
                          int64_t row, RowView& kept, RowView& out) {
      vectorized([=, unit = kept.read(row), y = out.room(row)] {
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) y[i] = unit[i] * w[i];
      });
      out.store(row);
    };
    for_each_row_of(work, saved[0], output);
    return output;
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const auto options = context->saved_data["options"].toTuple();
    const at::ScalarType input_type = options->elements()[1].toScalarType();
    const at::Tensor& normalized = saved[0];
    const int64_t width = normalized.size(-1);
    if (c10::GradMode::is_enabled()) {
      const at::Tensor rows = normalized.reshape({-1, width}) / saved[2].unsqueeze(1);
      const at::Tensor input = as_input(0, rows.view_as(normalized).to(input_type));
      const auto gradients =
          differentiable_gradients({input, saved[1]}, upstreams[0], [&](const auto& in) {
            const at::Tensor x = in[0].to(at::kFloat);
            const double epsilon = options->elements()[0].toDouble();
            return (x * (x.square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt() * in[1])
                .to(normalized.scalar_type());
          });
      return {gradients[0], gradients[1], {}, {}};
    }
    const at::Tensor for_input = normalized.new_empty(normalized.sizes(), input_type);
    const at::Tensor for_weight = saved[1].new_zeros({chunks_in(normalized), width});
    const auto work = [width, w = saved[1].const_data_ptr<float>(),
                       factor = saved[2].const_data_ptr<float>(),
                       sums = for_weight.data_ptr<float>()](int64_t row, RowView& kept,
                                                            RowView& upstream, RowView& out) {
      vectorized([=, unit = kept.read(row), dy = upstream.read(row), dx = out.room(row),
                  dw = sums + row / kRowsInChunk * width] {
        float along = 0;
#pragma omp simd reduction(+ : along)
        for (int64_t i = 0; i < width; ++i) along += dy[i] * w[i] * unit[i];
        const float trend = along / static_cast<float>(width);
#pragma omp simd
        for (int64_t i = 0; i < width; ++i) {
          dx[i] = (dy[i] * w[i] - unit[i] * trend) * factor[row];
          dw[i] += dy[i] * unit[i];
        }
      });
      out.store(row);
    };
    for_each_row_of(work, normalized, upstreams.front().contiguous(), for_input);
    return {for_input, context->needs_input_grad(1) ? for_weight.sum(0) : at::Tensor(), {}, {}};
  }
};

}  // namespace

Rederive rms_norm_rederiver(const torch::autograd::Node* node) {
  return rederiver_for<RmsNorm>(node);
}

at::Tensor rms_norm_as(at::ScalarType type, const at::Tensor& input, const at::Tensor& weight,
                       double epsilon) {
  const auto suits = [](const at::Tensor& tensor) {
    return is_plain(tensor) && tensor.scalar_type() != at::kHalf && tensor.is_contiguous() &&
           tensor.dim() > 0;
  };
  if (!suits(input)) return {};
  const at::Tensor gain = weight.defined() ? weight : input.new_ones({input.size(-1)});
  if (!suits(gain) || !gain.sizes().equals({input.size(-1)})) return {};
  return RmsNorm::apply(input, gain.to(at::kFloat), epsilon, type);
}

at::Tensor fast_rms_norm(const at::Tensor& input, const std::vector<int64_t>& shape,
                         const std::optional<at::Tensor>& weight, std::optional<double> epsilon) {
  const at::Tensor gain = weight.value_or(at::Tensor());
  if (!is_plain_float32(input) || input.dim() == 0 || shape != std::vector{input.size(-1)} ||
      (gain.defined() && !is_plain_float32(gain)))
    return {};
  return rms_norm_as(at::kFloat, input, gain,
                     epsilon.value_or(std::numeric_limits<float>::epsilon()));
}

}  // namespace fulmen::detail
