#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <fulmen/precision/kernels.h>

#include <array>
#include <cmath>
#include <span>

namespace fulmen::detail {
namespace {

constexpr size_t kChunkSize = 16384;

struct Chunk {
  size_t tensor;
  std::span<float> values;
  double sum_of_squares = 0;
};

template <bool write>
double scale_and_sum_squares(std::span<float> values, double factor) {
  // Separate sums let the compiler use vector instructions without reordering any addition.
  constexpr size_t kLanes = 16;
  std::array<double, kLanes> sums{};
  const auto visit = [&](size_t index, size_t lane) {
    if constexpr (write) values[index] = static_cast<float>(values[index] * factor);
    const double value = values[index];
    sums[lane] += value * value;
  };
  size_t start = 0;
  for (; start + kLanes <= values.size(); start += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) visit(start + lane, lane);
  }
  for (; start < values.size(); ++start) visit(start, 0);
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

bool is_flat_float(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.scalar_type() == at::kFloat && !tensor.is_neg() &&
         tensor.is_non_overlapping_and_dense();
}

double scale_and_measure_with_aten(const at::Tensor& tensor, double factor) {
  if (factor != 1) tensor.mul_(factor);
  return p_norm({tensor}, 2);
}

}  // namespace

std::vector<double> scale_and_measure(const std::vector<at::Tensor>& tensors, double factor) {
  const c10::AutoGradMode no_grad(false);
  std::vector<double> norms(tensors.size());
  std::vector<Chunk> chunks;
  size_t elements = 0;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (!is_flat_float(tensor)) continue;
    const std::span values(tensor.data_ptr<float>(), static_cast<size_t>(tensor.numel()));
    for (size_t start = 0; start < values.size(); start += kChunkSize) {
      chunks.push_back({index, values.subspan(start, std::min(kChunkSize, values.size() - start))});
    }
    elements += values.size();
  }

  const int64_t count = std::ssize(chunks);
  const int64_t grain = elements > 2 * kChunkSize ? 1 : count;
  at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    for (Chunk& chunk : std::span(chunks).subspan(begin, end - begin)) {
      chunk.sum_of_squares = factor == 1 ? scale_and_sum_squares<false>(chunk.values, factor)
                                         : scale_and_sum_squares<true>(chunk.values, factor);
    }
  });

  for (const Chunk& chunk : chunks) norms[chunk.tensor] += chunk.sum_of_squares;
  for (size_t index = 0; index < tensors.size(); ++index) {
    norms[index] = is_flat_float(tensors[index])
                       ? std::sqrt(norms[index])
                       : scale_and_measure_with_aten(tensors[index], factor);
  }
  return norms;
}

double p_norm(const std::vector<at::Tensor>& tensors, double p) {
  double largest = 0;
  for (const at::Tensor& tensor : tensors) {
    const double size = tensor.numel() > 0 ? tensor.detach().abs().max().item<double>() : 0;
    if (!std::isfinite(size)) return size;
    largest = std::max(largest, size);
  }
  if (largest == 0 || std::isinf(p)) return largest;
  // Dividing by the largest keeps the powers from overflowing.
  double sum = 0;
  for (const at::Tensor& tensor : tensors) {
    sum += tensor.detach().abs().to(at::kDouble).div_(largest).pow_(p).sum().item<double>();
  }
  return largest * std::pow(sum, 1 / p);
}

double combined_norm(const std::vector<double>& norms) {
  double total = 0;
  for (const double norm : norms) total = std::hypot(total, norm);
  return total;
}

}  // namespace fulmen::detail
