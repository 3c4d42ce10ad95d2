#include <ATen/Parallel.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/vector_code.h>
#include <fulmen/precision/chunks.h>
#include <fulmen/precision/kernels.h>

#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

namespace fulmen::detail {
namespace {

// Sums of squares in lanes, each of which is added to in the same order on every CPU.
class SumOfSquares {
 public:
  /// Scales the values first. Each call but the last must bring a multiple of 16.
  template <bool write>
  void add(float* values, size_t count, float factor) {
    vectorized([=, lanes = lanes_.data()] {
      using Floats [[gnu::vector_size(16)]] = float;
      using Doubles [[gnu::vector_size(32)]] = double;
      Doubles sums[4];
      std::memcpy(sums, lanes, sizeof sums);
      size_t done = 0;
      for (; done + kLanes <= count; done += kLanes) {
        // The CPU's own prefetcher stops at the end of each page.
        __builtin_prefetch(values + std::min(done + 512, count - 1));
        for (size_t part = 0; part < 4; ++part) {
          Floats scaled;
          std::memcpy(&scaled, values + done + 4 * part, sizeof scaled);
          scaled *= factor;
          if constexpr (write) std::memcpy(values + done + 4 * part, &scaled, sizeof scaled);
          const Doubles wide = {scaled[0], scaled[1], scaled[2], scaled[3]};
          sums[part] += wide * wide;
        }
      }
      std::memcpy(lanes, sums, sizeof sums);
      for (; done < count; ++done) {
        const float scaled = values[done] * factor;
        if constexpr (write) values[done] = scaled;
        lanes[done % kLanes] += double{scaled} * scaled;
      }
    });
  }

  double total() const { return std::accumulate(lanes_.begin(), lanes_.end(), 0.0); }

 private:
  static constexpr size_t kLanes = 16;
  std::array<double, kLanes> lanes_{};
};

double sum_of_squares(FlatValues values, size_t count, float factor, bool write) {
  SumOfSquares sum;
  const size_t block_size = values.is_narrow() ? Float32Block::kSize : count;
  for (size_t start = 0; start < count; start += block_size) {
    const size_t size = std::min(block_size, count - start);
    Float32Block block(values.from(start), size);
    if (write) {
      sum.add<true>(block.data(), size, factor);
      block.write_back();
    } else {
      sum.add<false>(block.data(), size, factor);
    }
  }
  // What counts is the values as they were rounded.
  return write && values.is_narrow() ? sum_of_squares(values, count, 1, /*write=*/false)
                                     : sum.total();
}

bool is_dense_on_gpu(const at::Tensor& tensor) { return tensor.is_cuda() && is_dense_real(tensor); }

// All at once, so that the host waits only once.
void measure_on_gpu(const std::vector<at::Tensor>& tensors, double factor, bool write,
                    std::vector<double>& norms) {
  std::map<c10::DeviceIndex, std::vector<size_t>> by_gpu;
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (is_dense_on_gpu(tensors[index])) by_gpu[tensors[index].device().index()].push_back(index);
  }
  for (const auto& [gpu, indices] : by_gpu) {
    std::vector<at::Tensor> together;
    for (const size_t index : indices) together.push_back(tensors[index]);
    if (write) scale_all(together, factor);
    const at::Tensor found = norms_on_device(together).cpu();
    const auto* norm = found.const_data_ptr<double>();
    for (const size_t index : indices) norms[index] = *norm++ * (write ? 1 : factor);
  }
}

std::vector<double> norms_of(const std::vector<at::Tensor>& tensors, double factor, bool write) {
  std::vector<double> norms(tensors.size());
  std::vector<FlatValues> flat(tensors.size());
  Chunks chunks;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    if (is_flat(tensor)) {
      flat[index] = FlatValues(tensor);
      chunks.add(index, tensor.numel());
      continue;
    }
    if (is_dense_on_gpu(tensor)) continue;
    const c10::AutoGradMode no_grad(false);
    if (write) tensor.mul_(factor);
    norms[index] = p_norm({tensor}, 2) * (write ? 1 : factor);
  }
  measure_on_gpu(tensors, factor, write, norms);

  std::vector<double> sums(chunks.all().size());
  chunks.run(Chunks::Order::forward, [&](const Chunks::Chunk& chunk, size_t number) {
    sums[number] = sum_of_squares(flat[chunk.tensor].from(chunk.start), chunk.count,
                                  static_cast<float>(factor), write);
  });
  for (size_t number = 0; number < sums.size(); ++number)
    norms[chunks.all()[number].tensor] += sums[number];
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (flat[index].data != nullptr) norms[index] = std::sqrt(norms[index]);
  }
  return norms;
}

}  // namespace

std::vector<double> scale_and_measure(const std::vector<at::Tensor>& tensors, double factor) {
  return norms_of(tensors, factor, /*write=*/factor != 1);
}

void scale_all(const std::vector<at::Tensor>& tensors, double factor) {
  if (factor == 1 || tensors.empty()) return;
  if (tensors.front().is_cpu()) {
    scale_and_measure(tensors, factor);
    return;
  }
  const c10::AutoGradMode no_grad(false);
  at::_foreach_mul_(tensors, factor);
}

void scale_all(const std::vector<at::Tensor>& tensors, const at::Tensor& factor) {
  const c10::AutoGradMode no_grad(false);
  // One launch takes tensors of the factor's type alone.
  std::map<at::ScalarType, std::vector<at::Tensor>> by_type;
  for (const at::Tensor& tensor : tensors) by_type[tensor.scalar_type()].push_back(tensor);
  for (const auto& [type, alike] : by_type)
    at::_foreach_mul_(alike, factor.to(c10::promoteTypes(type, at::kFloat)));
}

bool are_dense_on_one_gpu(const std::vector<at::Tensor>& tensors) {
  return !tensors.empty() && std::ranges::all_of(tensors, [&](const at::Tensor& tensor) {
    return is_dense_on_gpu(tensor) && tensor.device() == tensors.front().device();
  });
}

void copy_all(const std::vector<at::Tensor>& targets, const std::vector<at::Tensor>& sources) {
  // On a GPU, LibTorch 2.10 takes every target to be of the first one's type.
  std::map<std::pair<at::ScalarType, at::ScalarType>, std::array<std::vector<at::Tensor>, 2>> lists;
  for (size_t index = 0; index < targets.size(); ++index) {
    auto& [to, from] = lists[{targets[index].scalar_type(), sources[index].scalar_type()}];
    to.push_back(targets[index]);
    from.push_back(sources[index]);
  }
  for (const auto& [types, list] : lists) at::_foreach_copy_(list[0], list[1]);
}

at::Tensor norms_on_device(const std::vector<at::Tensor>& tensors, double p) {
  const c10::AutoGradMode no_grad(false);
  // A list of mixed types would be taken one launch at a time.
  std::map<at::ScalarType, std::vector<size_t>> by_type;
  for (size_t index = 0; index < tensors.size(); ++index)
    by_type[tensors[index].scalar_type()].push_back(index);
  std::vector<at::Tensor> norms(tensors.size());
  for (const auto& [type, indices] : by_type) {
    std::vector<at::Tensor> alike;
    for (const size_t index : indices) alike.push_back(tensors[index]);
    // In float32, the square of a finite gradient may overflow.
    const std::vector<at::Tensor> found = at::_foreach_norm(alike, p, at::kDouble);
    for (size_t place = 0; place < indices.size(); ++place) norms[indices[place]] = found[place];
  }
  return at::stack(norms);
}

std::vector<double> measure_as_scaled(const std::vector<at::Tensor>& tensors, double factor) {
  return norms_of(tensors, factor, /*write=*/false);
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
    // A running sum keeps its order on any number of threads.
    if (tensor.numel() > 0)
      sum += tensor.detach()
                 .abs()
                 .to(at::kDouble)
                 .div_(largest)
                 .pow_(p)
                 .flatten()
                 .cumsum_(0)[-1]
                 .item<double>();
  }
  return largest * std::pow(sum, 1 / p);
}

at::Tensor p_norm_on_device(std::vector<at::Tensor> tensors, double p) {
  at::Tensor zero = tensors.front().new_zeros({}, at::kDouble);
  std::erase_if(tensors, [](const at::Tensor& tensor) { return tensor.numel() == 0; });
  if (tensors.empty()) return zero;
  if (p <= 2 || std::isinf(p)) return norms_on_device(tensors, p).norm(p);
  // Dividing by the largest keeps the powers in range.
  const at::Tensor largest = p_norm_on_device(tensors, HUGE_VAL).clamp_min(DBL_MIN);
  for (at::Tensor& tensor : tensors) tensor = tensor.detach().to(at::kDouble).div(largest).norm(p);
  return at::stack(tensors).norm(p).mul(largest);
}

double combined_norm(const std::vector<double>& norms) {
  double squares = 0;
  for (const double norm : norms) squares += norm * norm;
  if (std::isnormal(squares)) return std::sqrt(squares);
  // Slower, but right for float64 gradients whose squares are out of range.
  double total = 0;
  for (const double norm : norms) total = std::hypot(total, norm);
  return total;
}

}  // namespace fulmen::detail
