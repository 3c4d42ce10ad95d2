#include <ATen/ops/stack.h>
#include <fulmen/core/assignment.h>
#include <fulmen/precision/gradient_use.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/scaled_gradient_guard.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <string_view>

namespace fulmen::detail {
namespace {

constexpr size_t kSampleBytes = 128;
constexpr size_t kWeightSampleBytes = 32;

// Empty where the values cannot be read in place; the version counter then stands alone.
std::string_view memory_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) return {};
  if (tensor.is_sparse()) return memory_of(tensor._values());
  if (tensor.layout() != at::kStrided || !tensor.is_non_overlapping_and_dense()) return {};
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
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

// Where in the weight an update by the gradient's value at this offset would show.
size_t offset_in_weight(const at::Tensor& weight, const at::Tensor& gradient, size_t offset) {
  if (!gradient.is_sparse()) return offset / gradient.itemsize() * weight.itemsize();
  if (!gradient.is_cpu() || gradient._nnz() == 0 || weight.layout() != at::kStrided) return 0;
  return *gradient._indices().const_data_ptr<int64_t>() * weight.stride(0) * weight.itemsize();
}

}  // namespace

std::string ScaledGradientGuard::Misuse::text() const {
  return is_update() ? "updated '" + parameter + "' from its gradient"
                     : "altered the gradient of '" + parameter + "'";
}

ScaledGradientGuard::ScaledGradientGuard(const std::vector<NamedParameter>& parameters, Depth depth)
    : parameters_(&parameters), marks_(parameters.size()) {
  const Assignment own_reads(records_norms(), false);
  for (size_t index = 0; index < parameters.size(); ++index) {
    const at::Tensor& weight = parameters[index].tensor;
    const at::Tensor& gradient = weight.grad();
    if (!gradient.defined()) continue;
    if (GradientUse* use = gradient.is_cpu() ? nullptr : gradient_use(weight)) {
      ++use->watchers;
      on_gpu_.push_back(weight);
    }
    const size_t start = first_nonzero(memory_of(gradient));
    marks_[index] = {
        depth == Depth::full ? mark_of(gradient, 0, std::string_view::npos)
                             : mark_of(gradient, start, kSampleBytes),
        mark_of(weight, offset_in_weight(weight, gradient, start), kWeightSampleBytes)};
  }
  forget_reads();
}

ScaledGradientGuard::~ScaledGradientGuard() {
  for (const at::Tensor& weight : on_gpu_) {
    if (GradientUse* use = gradient_use(weight)) --use->watchers;
  }
}

std::optional<ScaledGradientGuard::Misuse> ScaledGradientGuard::first_misuse_on_gpu() const {
  if (on_gpu_.empty()) return std::nullopt;
  std::vector<const std::string*> names;
  std::vector<at::Tensor> changes;
  for (size_t index = 0; index < marks_.size(); ++index) {
    const auto& [name, tensor] = (*parameters_)[index];
    const GradientUse* use = gradient_use(tensor);
    if (use == nullptr || !use->norms_before.defined() ||
        marks_[index].gradient.identity == nullptr || !tensor.grad().defined())
      continue;
    names.push_back(&name);
    // By their bits, since they may be NaN.
    const at::Tensor now = gradient_and_weight_norms(tensor, tensor.grad());
    changes.push_back(now.view(at::kLong).ne(use->norms_before.view(at::kLong)));
  }
  if (changes.empty()) return std::nullopt;
  const at::Tensor all = at::stack(changes).cpu();
  const bool* has_changed = all.const_data_ptr<bool>();
  for (const std::string* name : names) {
    if (has_changed[0] || has_changed[1]) return Misuse{*name, has_changed[0], has_changed[1]};
    has_changed += 2;
  }
  return std::nullopt;
}

void ScaledGradientGuard::forget_reads() const {
  for (const NamedParameter& parameter : *parameters_) {
    GradientUse* use = gradient_use(parameter.tensor);
    if (use == nullptr) continue;
    use->was_read.store(false, std::memory_order_relaxed);
    use->norms_before.reset();
  }
}

ScaledGradientGuard::Mark ScaledGradientGuard::mark_of(const at::Tensor& tensor, size_t offset,
                                                       size_t length) {
  if (!tensor.defined()) return {};
  const std::string_view bytes = memory_of(tensor);
  const std::string_view sample = bytes.substr(std::min(offset, bytes.size()), length);
  return {tensor.unsafeGetTensorImpl(), tensor._version(), offset, length,
          std::hash<std::string_view>()(sample)};
}

std::optional<ScaledGradientGuard::Misuse> ScaledGradientGuard::first_misuse() const {
  if (misuse_) return misuse_;
  const Assignment own_reads(records_norms(), false);
  std::vector<Marks> now(marks_.size());
  std::vector<bool> was_read(marks_.size());
  for (size_t index = 0; index < now.size(); ++index) {
    const at::Tensor& tensor = (*parameters_)[index].tensor;
    const GradientUse* use = gradient_use(tensor);
    was_read[index] = use != nullptr && use->was_read;
    const auto& [gradient, weight] = marks_[index];
    now[index].gradient = mark_of(tensor.grad(), gradient.offset, gradient.length);
    if (weight.identity != nullptr)
      now[index].weight = mark_of(tensor, weight.offset, weight.length);
  }
  misuse_ = first_misuse_on_gpu();
  forget_reads();
  for (size_t index = 0; index < now.size() && !misuse_; ++index) {
    const bool is_altered = now[index].gradient != marks_[index].gradient;
    const bool has_moved = was_read[index] && now[index].weight != marks_[index].weight;
    if (is_altered || has_moved) misuse_ = {(*parameters_)[index].name, is_altered, has_moved};
  }
  marks_ = std::move(now);
  return misuse_;
}

}  // namespace fulmen::detail
