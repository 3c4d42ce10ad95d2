#include <ATen/Parallel.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/backend/interception.h>
#include <fulmen/backend/kernels/batch_norm.h>
#include <fulmen/backend/kernels/fast_kernels.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fulmen::detail {
namespace {

// A number for each channel, repeated to line up with a block of whole pixels.
using PerChannel = std::array<float, Float32Block::kSize>;

// Channels-last images, block by block.
class Pixels {
 public:
  explicit Pixels(const at::Tensor& images)
      : channels(images.size(1)),
        size_(images.numel()),
        block_(Float32Block::kSize / channels * channels) {}

  double count() const { return static_cast<double>(size_) / static_cast<double>(channels); }

  PerChannel repeated(const auto& value_for_channel) const {
    PerChannel values{};
    for (size_t i = 0; i < block_; ++i)
      values[i] = i < channels ? static_cast<float>(value_for_channel(i)) : values[i - channels];
    return values;
  }

  /// Calls `work(start, count)` for each block.
  void for_each(const auto& work) const {
    in_chunks([&](size_t /*chunk*/, const auto& for_each_block) { for_each_block(work); });
  }

  /// Two sums for each channel, to which `work(start, count, first, second)` adds each block. Their
  /// order does not depend on the number of threads.
  std::vector<std::array<double, 2>> sum(const auto& work) const {
    std::vector<std::array<double, 2>> sums(chunks() * channels);
    in_chunks([&](size_t chunk, const auto& for_each_block) {
      PerChannel first{};
      PerChannel second{};
      for_each_block(
          [&](size_t start, size_t count) { work(start, count, first.data(), second.data()); });
      for (size_t pixel = 0; pixel < block_; pixel += channels) {
        for (size_t channel = 0; channel < channels; ++channel) {
          sums[chunk * channels + channel][0] += first[pixel + channel];
          sums[chunk * channels + channel][1] += second[pixel + channel];
        }
      }
    });
    for (size_t i = channels; i < sums.size(); ++i) {
      for (const size_t which : {0, 1}) sums[i % channels][which] += sums[i][which];
    }
    sums.resize(channels);
    return sums;
  }

  size_t channels;

 private:
  static constexpr size_t kBlocksInChunk = 64;

  size_t chunks() const { return (size_ - 1) / (block_ * kBlocksInChunk) + 1; }

  void in_chunks(const auto& visit) const {
    at::parallel_for(0, static_cast<int64_t>(chunks()), 1, [&](size_t begin, size_t end) {
      for (size_t chunk = begin; chunk < end; ++chunk) {
        visit(chunk, [&](const auto& work) {
          const size_t last = std::min(size_, (chunk + 1) * block_ * kBlocksInChunk);
          for (size_t start = chunk * block_ * kBlocksInChunk; start < last; start += block_)
            work(start, std::min(block_, last - start));
        });
      }
    });
  }

  size_t size_;
  size_t block_;
};

FlatValues values_if_any(const at::Tensor& tensor) {
  return tensor.defined() ? FlatValues(tensor) : FlatValues();
}

// Returns each channel's mean and the inverse of its deviation, and moves the running statistics.
// Undefined if sums in float32 cannot tell them.
at::Tensor take_statistics(const at::Tensor& input, const BatchNormOperands& norm) {
  const Pixels pixels(input);
  const FlatValues inputs(input);
  // Sums of distances from a pixel near the middle, since a large mean would drown the variance.
  Float32Block middle(inputs.from(static_cast<size_t>(pixels.count() / 2) * pixels.channels),
                      pixels.channels);
  const PerChannel origins =
      pixels.repeated([&](size_t channel) { return middle.data()[channel]; });
  const auto sums = pixels.sum([&](size_t start, size_t count, float* first, float* second) {
    Float32Block in(inputs.from(start), count);
    vectorized([=, x = in.data(), origin = origins.data()] {
#pragma omp simd
      for (size_t i = 0; i < count; ++i) {
        first[i] += x[i] - origin[i];
        second[i] += (x[i] - origin[i]) * (x[i] - origin[i]);
      }
    });
  });

  // That pixel may be an outlier, and the squares may overflow.
  constexpr double kMostSquaredDeviations = 1000;
  for (const auto& [distances, squares] : sums) {
    const double offset = distances / pixels.count();
    const double variance = squares / pixels.count() - offset * offset;
    if (!std::isfinite(variance) || offset * offset > kMostSquaredDeviations * variance) return {};
  }

  at::Tensor statistics = at::empty({2, input.size(1)}, at::kFloat);
  const auto move = [momentum = norm.momentum](const at::Tensor& running, size_t channel,
                                               double value) {
    float& kept = running.data_ptr<float>()[channel];
    kept = static_cast<float>((1 - momentum) * kept + momentum * value);
  };
  for (size_t channel = 0; channel < pixels.channels; ++channel) {
    const double offset = sums[channel][0] / pixels.count();
    const double variance = sums[channel][1] / pixels.count() - offset * offset;
    statistics.data_ptr<float>()[channel] = static_cast<float>(origins[channel] + offset);
    statistics.data_ptr<float>()[pixels.channels + channel] =
        static_cast<float>(1 / std::sqrt(variance + norm.epsilon));
    move(norm.running_mean, channel, origins[channel] + offset);
    move(norm.running_var, channel, variance * pixels.count() / (pixels.count() - 1));
  }
  return statistics;
}

struct FusedBatchNorm : torch::autograd::Function<FusedBatchNorm> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias,
                            const at::Tensor& statistics, const std::optional<at::Tensor>& shortcut,
                            bool with_relu, double epsilon) {
    const Pixels pixels(input);
    const float* taken = statistics.const_data_ptr<float>();
    const PerChannel means = pixels.repeated([&](size_t c) { return taken[c]; });
    const PerChannel gains = pixels.repeated(
        [&](size_t c) { return weight.const_data_ptr<float>()[c] * taken[pixels.channels + c]; });
    const PerChannel biases =
        pixels.repeated([&](size_t c) { return bias.const_data_ptr<float>()[c]; });
    const PerChannel zeros{};
    at::Tensor output = at::empty_like(input);
    pixels.for_each([&, inputs = FlatValues(input),
                     shortcuts = values_if_any(shortcut.value_or(at::Tensor())),
                     outputs = FlatValues(output)](size_t start, size_t count) {
      Float32Block in(inputs.from(start), count);
      Float32Block added(shortcuts.from(start), count);
      Float32Block out(outputs.from(start), count, Float32Block::Use::write_only);
      vectorized([count, x = in.data(), y = out.data(),
                  extra = shortcut ? added.data() : zeros.data(), mean = means.data(),
                  gain = gains.data(), shift = biases.data(), floor = with_relu ? 0 : -HUGE_VALF] {
#pragma omp simd
        for (size_t i = 0; i < count; ++i) {
          const float value = (x[i] - mean[i]) * gain[i] + shift[i] + extra[i];
          y[i] = value < floor ? floor : value;
        }
      });
      out.write_back();
    });
    context->save_for_backward({input, weight, statistics, with_relu ? output : at::Tensor()});
    context->saved_data["has_shortcut"] = shortcut.has_value();
    context->saved_data["epsilon"] = epsilon;
    return output;
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& upstreams) {
    const std::vector<at::Tensor> saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const bool with_relu = saved[3].defined();
    const bool has_shortcut = context->saved_data["has_shortcut"].toBool();
    // Only LibTorch's operations can be differentiated again.
    if (c10::GradMode::is_enabled()) {
      const at::Tensor passed =
          with_relu ? at::threshold_backward(upstreams[0], saved[3], 0) : upstreams[0];
      const auto [for_input, for_weight, for_bias] = at::native_batch_norm_backward(
          passed, input, saved[1], {}, {}, saved[2][0], saved[2][1], /*train=*/true,
          context->saved_data["epsilon"].toDouble(), {true, true, true});
      return {for_input, for_weight, for_bias, {}, has_shortcut ? passed : at::Tensor(), {}, {}};
    }
    const Pixels pixels(input);
    const float* taken = saved[2].const_data_ptr<float>();
    const float* inverse = taken + pixels.channels;
    const PerChannel means = pixels.repeated([&](size_t c) { return taken[c]; });
    const PerChannel ones = pixels.repeated([](size_t /*c*/) { return 1; });
    const FlatValues inputs(input);
    const at::Tensor upstream = upstreams.front().contiguous(at::MemoryFormat::ChannelsLast);

    // The gradient behind the ReLU, which is also the shortcut's.
    const at::Tensor passed = at::empty_like(input);
    const auto sums = pixels.sum(
        [&, ups = FlatValues(upstream), outputs = values_if_any(saved[3]),
         passes = FlatValues(passed)](size_t start, size_t count, float* first, float* second) {
          Float32Block in(inputs.from(start), count);
          Float32Block up(ups.from(start), count);
          Float32Block out(outputs.from(start), count);
          Float32Block through(passes.from(start), count, Float32Block::Use::write_only);
          vectorized([=, x = in.data(), dy = up.data(), y = with_relu ? out.data() : ones.data(),
                      g = through.data(), mean = means.data()] {
#pragma omp simd
            for (size_t i = 0; i < count; ++i) {
              const float arriving = dy[i];
              const float gradient = g[i] = y[i] <= 0 ? 0 : arriving;
              first[i] += gradient;
              second[i] += gradient * (x[i] - mean[i]);
            }
          });
          through.write_back();
        });

    const PerChannel gains =
        pixels.repeated([&](size_t c) { return saved[1].const_data_ptr<float>()[c] * inverse[c]; });
    const PerChannel levels =
        pixels.repeated([&](size_t c) { return sums[c][0] / pixels.count(); });
    const PerChannel trends = pixels.repeated(
        [&](size_t c) { return sums[c][1] / pixels.count() * inverse[c] * inverse[c]; });
    const at::Tensor for_input = has_shortcut ? at::empty_like(input) : passed;
    pixels.for_each([&, passes = FlatValues(passed), results = FlatValues(for_input)](
                        size_t start, size_t count) {
      Float32Block in(inputs.from(start), count);
      Float32Block through(passes.from(start), count);
      Float32Block out(results.from(start), count, Float32Block::Use::write_only);
      vectorized([count, x = in.data(), g = through.data(), dx = out.data(), mean = means.data(),
                  gain = gains.data(), level = levels.data(), trend = trends.data()] {
#pragma omp simd
        for (size_t i = 0; i < count; ++i)
          dx[i] = (g[i] - level[i] - (x[i] - mean[i]) * trend[i]) * gain[i];
      });
      out.write_back();
    });

    const at::Tensor for_weight = at::empty_like(saved[1]);
    const at::Tensor for_bias = at::empty_like(saved[1]);
    for (size_t c = 0; c < pixels.channels; ++c) {
      for_weight.data_ptr<float>()[c] = static_cast<float>(sums[c][1] * inverse[c]);
      for_bias.data_ptr<float>()[c] = static_cast<float>(sums[c][0]);
    }
    return {for_input, for_weight, for_bias, {}, has_shortcut ? passed : at::Tensor(), {}, {}};
  }
};

}  // namespace

at::Tensor fast_batch_norm(const at::Tensor& input, const BatchNormOperands& norm,
                           const at::Tensor& shortcut, bool with_relu) {
  if (!uses_fast_kernels() || c10::impl::tls_is_dispatch_key_included(kSyncBatchNormKey) ||
      !is_plain(input) || !input.is_contiguous(at::MemoryFormat::ChannelsLast) ||
      std::cmp_greater(input.size(1), Float32Block::kSize) || input.numel() == input.size(1))
    return {};
  for (const at::Tensor& tensor : {norm.weight, norm.bias, norm.running_mean, norm.running_var}) {
    if (!is_plain_float32(tensor) || !tensor.is_contiguous() ||
        !tensor.sizes().equals({input.size(1)}))
      return {};
  }
  if (shortcut.defined() &&
      (!is_plain(shortcut) || shortcut.dtype() != input.dtype() || !same_layout(shortcut, input)))
    return {};
  static const Operation kOperation{.name = "batch_norm", .kind = Operation::Kind::batch_norm};
  return run_fused(
      kOperation, {input, norm.weight, norm.bias, norm.running_mean, norm.running_var, shortcut},
      [&](const auto& in) {
        const at::Tensor statistics =
            take_statistics(in[0], {in[1], in[2], in[3], in[4], norm.momentum, norm.epsilon});
        if (!statistics.defined()) return at::Tensor();
        return FusedBatchNorm::apply(in[0], in[1], in[2], statistics,
                                     in[5].defined() ? std::optional(in[5]) : std::nullopt,
                                     with_relu, norm.epsilon);
      });
}

}  // namespace fulmen::detail
