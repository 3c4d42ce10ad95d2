#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <fulmen/backend/kernels/products.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/backend/kernels/winograd.h>

#include <cstring>

namespace fulmen::detail {
namespace {

template <size_t rows, size_t columns>
using Coefficients = std::array<std::array<float, columns>, rows>;

template <size_t rows, size_t columns>
constexpr Coefficients<columns, rows> transposed(const Coefficients<rows, columns>& matrix) {
  Coefficients<columns, rows> result{};
  for (size_t i = 0; i < rows * columns; ++i)
    result[i % columns][i / columns] = matrix[i / columns][i % columns];
  return result;
}

// The transposed B, G and the transposed A of Lavin and Gray's paper.
constexpr Coefficients<4, 4> kForInput{{{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}}};
constexpr Coefficients<4, 3> kForWeight{{{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}}};
constexpr Coefficients<2, 4> kForOutput{{{1, 1, 1, 0}, {0, 1, -1, -1}}};

// A square of pixels, row by row. Each points to its channels.
using Square = std::array<float*, 16>;
using Channels [[gnu::vector_size(kWinogradChannels * sizeof(float))]] = float;

// The loops unroll, so that a coefficient of 0 or 1 costs nothing.
template <auto matrix>
[[gnu::always_inline]] inline void multiply_line(const Channels* in, Channels* out, size_t stride) {
#pragma GCC unroll 4
  for (size_t i = 0; i < matrix.size(); ++i) {
    Channels sum = -Channels{};
#pragma GCC unroll 4
    for (size_t j = 0; j < matrix[0].size(); ++j) {
      if (matrix[i][j] != 0) sum += matrix[i][j] * in[j * stride];
    }
    out[i * stride] = sum;
  }
}

// `out = matrix * in * transposed(matrix)`, for one vector of channels.
template <auto matrix>
[[gnu::always_inline]] inline void transform_square(const Square& in, const Square& out,
                                                    int64_t channel) {
  constexpr size_t kFrom = matrix[0].size();
  constexpr size_t kTo = matrix.size();
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): a template would drop the vector's attribute.
  Channels values[16], halfway[16];
#pragma GCC unroll 16
  for (size_t i = 0; i < kFrom * kFrom; ++i)
    std::memcpy(&values[i / kFrom * 4 + i % kFrom], in[i] + channel, sizeof(Channels));
#pragma GCC unroll 4
  for (size_t i = 0; i < kFrom; ++i) multiply_line<matrix>(values + i, halfway + i, 4);
#pragma GCC unroll 4
  for (size_t i = 0; i < kTo; ++i) multiply_line<matrix>(halfway + 4 * i, values + 4 * i, 1);
#pragma GCC unroll 16
  for (size_t i = 0; i < kTo * kTo; ++i)
    std::memcpy(out[i] + channel, &values[i / kTo * 4 + i % kTo], sizeof(Channels));
}

template <auto matrix>
void transform(int64_t count, int64_t channels, const auto& source, const auto& target) {
  at::parallel_for(0, count, 8, [&](int64_t begin, int64_t end) {
    // What lies outside an image reads as 0, and is written to nowhere.
    std::vector<float> outside(2 * channels);
    vectorized([&] {
      for (int64_t index = begin; index < end; ++index) {
        const Square in = source.square(index, matrix[0].size(), outside.data());
        const Square out = target.square(index, matrix.size(), outside.data() + channels);
        for (int64_t channel = 0; channel < channels; channel += kWinogradChannels)
          transform_square<matrix>(in, out, channel);
      }
    });
  });
}

// Squares that lie two pixels apart in a batch of images. A weight is a batch of 3 x 3 images.
struct Tiles {
  /// One for each 2 x 2 pixels of `output`, starting `margin` pixels above and to the left of them.
  Tiles(const at::Tensor& images, const at::Tensor& output, int64_t own_margin = 0)
      : Tiles(images) {
    rows = (output.size(2) + 1) / 2;
    columns = (output.size(3) + 1) / 2;
    margin = own_margin;
  }
  /// One for each image.
  explicit Tiles(const at::Tensor& images)
      : data(const_cast<float*>(images.const_data_ptr<float>())),
        channels(images.size(1)),
        height(images.size(2)),
        width(images.size(3)) {}

  Tiles from(int64_t tile) const {
    Tiles rest = *this;
    rest.first += tile;
    return rest;
  }

  Square square(int64_t index, int64_t side, float* outside) const {
    const int64_t tile = first + index;
    const int64_t top = tile / columns % rows * 2 - margin;
    const int64_t left = tile % columns * 2 - margin;
    float* image = data + tile / columns / rows * height * width * channels;
    Square pixels{};
    for (int64_t i = 0; i < side * side; ++i) {
      const int64_t y = top + i / side;
      const int64_t x = left + i % side;
      const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
      pixels[i] = is_inside ? image + (y * width + x) * channels : outside;
    }
    return pixels;
  }

  float* data;
  int64_t channels, height, width;
  int64_t rows = 1, columns = 1, margin = 0, first = 0;
};

// Transformed squares, as a matrix of [square, channel] for each of their 16 places.
struct Transformed {
  // The gap keeps the matrices from competing for the same cache sets.
  Transformed(int64_t count, int64_t own_channels)
      : channels(own_channels),
        stride(count * channels + 16),
        matrices(at::detail::empty_strided_cpu({16, count, channels}, {stride, channels, 1},
                                               at::kFloat)) {}

  Square square(int64_t index, int64_t /*side*/, float* /*outside*/) const {
    Square places{};
    for (int64_t i = 0; i < 16; ++i) places[i] = data + i * stride + index * channels;
    return places;
  }

  int64_t channels, stride;
  at::Tensor matrices;
  float* data = matrices.data_ptr<float>();
};

template <auto matrix>
at::Tensor transformed(const Tiles& tiles, int64_t count) {
  const Transformed result(count, tiles.channels);
  transform<matrix>(count, tiles.channels, tiles, result);
  return result.matrices;
}

at::Tensor empty_images(at::IntArrayRef sizes) {
  return at::detail::empty_cpu(sizes, at::kFloat, false, at::MemoryFormat::ChannelsLast);
}

// Calls `work(first, count)` for even blocks of the tiles from `begin` to `end`.
void for_each_block(int64_t begin, int64_t end, int64_t channels, const auto& work) {
  // Fewer multiply more slowly, and more leave a core's cache.
  const int64_t most = std::clamp<int64_t>(channels, 128, 256);
  const int64_t size = (end - begin - 1) / ((end - begin - 1) / most + 1) + 1;
  for (int64_t first = begin; first < end; first += size) work(first, std::min(size, end - first));
}

// `weights` are transformed, and [16, channel of the input, channel of the output].
at::Tensor convolve(const at::Tensor& input, const at::Tensor& weights, int64_t padding) {
  at::Tensor output = empty_images({input.size(0), weights.size(2), input.size(2) + 2 * padding - 2,
                                    input.size(3) + 2 * padding - 2});
  const Tiles inputs(input, output, padding);
  const Tiles outputs(output, output);
  const int64_t count = input.size(0) * inputs.rows * inputs.columns;
  at::parallel_for(0, count, 48, [&](int64_t begin, int64_t end) {
    for_each_block(begin, end, inputs.channels, [&](int64_t first, int64_t size) {
      const Transformed sums(size, outputs.channels);
      multiply_into(sums.matrices, transformed<kForInput>(inputs.from(first), size), weights, 0);
      transform<kForOutput>(size, outputs.channels, sums, outputs.from(first));
    });
  });
  return output;
}

}  // namespace

at::Tensor winograd_forward(const at::Tensor& input, const at::Tensor& weight, int64_t padding) {
  const at::Tensor weights = transformed<kForWeight>(Tiles(weight), weight.size(0)).mT();
  // oneDNN is slow with a small factor that is transposed.
  return convolve(input, input.size(1) <= 128 ? weights.contiguous() : weights, padding);
}

at::Tensor winograd_input_gradient(const at::Tensor& upstream, const at::Tensor& weight,
                                   int64_t padding) {
  // It is a convolution with the weight turned upside down.
  constexpr Coefficients<4, 3> kTurned{kForWeight[3], kForWeight[1], kForWeight[2], kForWeight[0]};
  return convolve(upstream, transformed<kTurned>(Tiles(weight), weight.size(0)), 2 - padding);
}

at::Tensor winograd_weight_gradient(const at::Tensor& upstream, const at::Tensor& input,
                                    int64_t padding) {
  const Tiles inputs(input, upstream, padding);
  const Tiles upstreams(upstream, upstream);
  const int64_t count = input.size(0) * inputs.rows * inputs.columns;
  // Where the sums are small beside the images, each thread has its own. Otherwise they share out
  // the 16 products of each block.
  const int64_t threads = at::get_num_threads();
  const int64_t parts = count >= 4 * threads * inputs.channels ? threads : 1;
  std::vector<Transformed> sums;
  sums.reserve(parts);
  for (int64_t part = 0; part < parts; ++part)
    sums.emplace_back(upstreams.channels, inputs.channels);
  at::parallel_for(0, parts, 1, [&](int64_t first_part, int64_t last_part) {
    for (int64_t part = first_part; part < last_part; ++part) {
      const int64_t begin = count * part / parts;
      for_each_block(
          begin, count * (part + 1) / parts, inputs.channels, [&](int64_t first, int64_t size) {
            multiply_into(sums[part].matrices,
                          transformed<transposed(kForOutput)>(upstreams.from(first), size).mT(),
                          transformed<kForInput>(inputs.from(first), size), first == begin ? 0 : 1);
          });
    }
  });
  for (int64_t part = 1; part < parts; ++part) sums[0].matrices.add_(sums[part].matrices);
  at::Tensor gradient = empty_images({upstreams.channels, inputs.channels, 3, 3});
  transform<transposed(kForWeight)>(upstreams.channels, inputs.channels, sums[0], Tiles(gradient));
  return gradient;
}

}  // namespace fulmen::detail
