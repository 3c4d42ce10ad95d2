#include <fulmen/precision/kernels.h>
#include <fulmen/precision/scaled_gradient_guard.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>

namespace fulmen::detail {
namespace {

constexpr size_t kSampleBytes = 128;

// Empty where the values cannot be read in place; the version counter then stands alone.
std::string_view bytes_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) return {};
  const at::Tensor values = tensor.is_sparse() ? tensor._values() : tensor;
  if (values.layout() != at::kStrided || !values.is_non_overlapping_and_dense()) return {};
  return {static_cast<const char*>(values.const_data_ptr()), values.nbytes()};
}

// Passes over 0x80 too, the only other byte in a negative zero.
size_t first_nonzero(std::string_view bytes) {
  size_t start = 0;
  for (uint64_t word = 0; start + sizeof word <= bytes.size(); start += sizeof word) {
    std::memcpy(&word, bytes.data() + start, sizeof word);
    if ((word & 0x7F7F7F7F7F7F7F7FU) != 0) break;
  }
  const auto found = std::ranges::find_if(bytes.substr(start), [](char byte) {
    return (static_cast<unsigned char>(byte) & 0x7FU) != 0;
  });
  return found == bytes.end() ? 0 : found - bytes.begin();
}

}  // namespace

ScaledGradientGuard::ScaledGradientGuard(const std::vector<NamedParameter>& parameters, Depth depth)
    : parameters_(&parameters) {
  marks_.reserve(parameters.size());
  for (const NamedParameter& parameter : parameters) {
    const at::Tensor& tensor = parameter.tensor.grad();
    marks_.push_back(depth == Depth::full
                         ? mark_of(tensor, 0, std::string_view::npos)
                         : mark_of(tensor, first_nonzero(bytes_of(tensor)), kSampleBytes));
  }
  if (depth == Depth::full) norms_ = norms_on_gpu();
}

std::vector<uint64_t> ScaledGradientGuard::norms_on_gpu() const {
  std::vector<at::Tensor> tensors;
  std::vector<size_t> indices;
  for (size_t index = 0; index < parameters_->size(); ++index) {
    const at::Tensor& tensor = (*parameters_)[index].tensor.grad();
    if (!tensor.defined() || tensor.is_cpu()) continue;
    tensors.push_back(tensor.is_sparse() ? tensor._values() : tensor);
    indices.push_back(index);
  }
  std::vector<uint64_t> bits(parameters_->size());
  const std::vector<double> norms = scale_and_measure(tensors, 1);
  for (size_t place = 0; place < norms.size(); ++place)
    bits[indices[place]] = std::bit_cast<uint64_t>(norms[place]);
  return bits;
}

ScaledGradientGuard::Mark ScaledGradientGuard::mark_of(const at::Tensor& tensor, size_t offset,
                                                       size_t length) {
  if (!tensor.defined()) return {};
  const std::string_view bytes = bytes_of(tensor);
  const std::string_view sample = bytes.substr(std::min(offset, bytes.size()), length);
  return {tensor.unsafeGetTensorImpl(), tensor._version(), offset, length,
          std::hash<std::string_view>()(sample)};
}

const std::string* ScaledGradientGuard::first_altered() const {
  const std::vector<uint64_t> norms = norms_.empty() ? norms_ : norms_on_gpu();
  for (size_t index = 0; index < marks_.size(); ++index) {
    const Mark& mark = marks_[index];
    const NamedParameter& parameter = (*parameters_)[index];
    if (mark != mark_of(parameter.tensor.grad(), mark.offset, mark.length) ||
        (!norms.empty() && norms[index] != norms_[index]))
      return &parameter.name;
  }
  return nullptr;
}

}  // namespace fulmen::detail
