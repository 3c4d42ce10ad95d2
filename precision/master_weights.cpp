#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/backend/kernels/widening.h>
#include <fulmen/backend/shared_storage.h>
#include <fulmen/core/console.h>
#include <fulmen/core/file_backed.h>
#include <fulmen/core/random.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/precision/finiteness.h>
#include <fulmen/precision/kernels.h>
#include <fulmen/precision/master_weights.h>
#include <fulmen/precision/named_tensors.h>
#include <fulmen/precision/stochastic_rounding.h>
#include <torch/nn/module.h>

#include <unordered_set>

namespace fulmen::detail {
namespace {

// Adds the names of the parameters with a value that the cast would make infinite.
void keep_what_is_beyond_float16(const torch::nn::Module& model, std::vector<std::string>& kept) {
  for (const auto& item : model.named_parameters()) {
    if (!is_beyond_float16(item.value())) continue;
    note(fmt::format("note: '{}' holds {:g}, which is infinite in float16, so it stays in float32.",
                     item.key(), ValueRange(item->nan_to_num(0, 0, 0)).largest()));
    kept.push_back(item.key());
  }
}

// Tables such as rotary frequencies do not survive 16 bits. A batch norm's kernels want its
// statistics in the type of its weights, and a view of a weight must remain one.
std::vector<at::Tensor> free_buffers(const torch::nn::Module& model) {
  std::unordered_set<const void*> bound;
  for (const auto& tensors : {model.parameters(), tensors_of_batch_norms(model)}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined()) bound.insert(storage_of(tensor));
    }
  }
  std::vector<at::Tensor> buffers = model.buffers();
  std::erase_if(buffers, [&](const at::Tensor& buffer) {
    return !buffer.defined() || bound.contains(storage_of(buffer));
  });
  return buffers;
}

}  // namespace

void bring_up_to_date(const at::Tensor& master, const at::Tensor& narrow) {
  if (master.sizes() != narrow.sizes() || narrow.layout() != at::kStrided) {
    if (!same_bits(master.to(narrow.scalar_type()), narrow)) master.set_data(narrow.to(at::kFloat));
  } else if (is_flat(narrow) && same_layout(narrow, master)) {
    const FlatValues values(narrow);
    float* masters = master.data_ptr<float>();
    at::parallel_for(0, narrow.numel(), 32768, [&](int64_t begin, int64_t end) {
      adopt_changes(values.from(begin), masters + begin, end - begin);
    });
  } else {
    copy_into(master, at::where(master.to(narrow.scalar_type()).eq(narrow), master, narrow));
  }
  if (master.has_storage())
    drop_spilled_pages({static_cast<const char*>(master.const_data_ptr()), 1});
}

void MasterWeights::cast(const torch::nn::Module& model, const CastOptions& options) {
  settings_ = options;
  if (!settings_.weights) return;
  const at::ScalarType type = *settings_.weights;
  if (type == at::kHalf) keep_what_is_beyond_float16(model, settings_.keep_fp32);
  std::vector<at::Tensor> named = kept_in_float32(
      model, settings_.keep_fp32,
      settings_.keep_batchnorm_fp32 ? BatchNorms::all_included : BatchNorms::together);
  if (narrow_type()) std::ranges::copy(free_buffers(model), std::back_inserter(named));
  std::unordered_set<const void*> kept_memory;
  for (const at::Tensor& tensor : named) kept_memory.insert(storage_of(tensor));

  std::vector<at::Tensor> kept;
  std::vector<at::Tensor> others;
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) {
      const at::Tensor& tensor = item.value();
      if (!tensor.defined() || !tensor.is_floating_point()) continue;
      (kept_memory.contains(storage_of(tensor)) ? kept : others).push_back(tensor);
    }
  }
  cast_tensors(kept, at::kFloat);
  // One storage at a time, so that the model is never held twice.
  std::map<const void*, size_t> places;
  std::vector<std::vector<at::Tensor>> sharing;
  for (const at::Tensor& tensor : others) {
    const auto [place, is_new] = places.try_emplace(storage_of(tensor), sharing.size());
    (is_new ? sharing.emplace_back() : sharing[place->second]).push_back(tensor);
  }
  for (const std::vector<at::Tensor>& tensors : sharing) cast_tensors(tensors, type);
}

void MasterWeights::cast_tensors(const std::vector<at::Tensor>& tensors, at::ScalarType type) {
  if (settings_.master_weights && c10::isReducedFloatingType(type)) {
    const std::vector<at::Tensor> masters = converted_together(tensors, at::kFloat);
    for (size_t index = 0; index < tensors.size(); ++index)
      pairs_.try_emplace(tensors[index].unsafeGetTensorImpl(),
                         Pair{tensors[index], masters[index]});
  }
  const std::vector<at::Tensor> data = converted_together(tensors, type);
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].scalar_type() == type) continue;
    tensors[index].set_data(data[index]);
    tensors[index].mutable_grad().reset();
  }
}

void MasterWeights::release() {
  frozen_.release();
  for (const auto& [identity, pair] : pairs_) pair.tensor.set_data(precise(pair.tensor));
  pairs_.clear();
}

const at::Tensor* MasterWeights::master_of(const at::Tensor& tensor) const {
  if (!c10::isReducedFloatingType(tensor.scalar_type())) return nullptr;
  const auto found = pairs_.find(tensor.unsafeGetTensorImpl());
  return found != pairs_.end() ? &found->second.master : nullptr;
}

at::Tensor MasterWeights::precise(const at::Tensor& tensor) const {
  if (const at::Tensor* exact = frozen_.exact_of(tensor)) {
    bring_up_to_date(*exact, tensor.variable_data().cpu());
    return *exact;
  }
  const at::Tensor* master = master_of(tensor);
  if (master == nullptr) return tensor;
  const at::Tensor narrow = tensor.variable_data();
  const std::optional<Rows>& rows = pairs_.at(tensor.unsafeGetTensorImpl()).rows;
  // During the update, the tensor itself is narrowed to those rows.
  if (!rows || narrow.sizes() == master->sizes()) {
    bring_up_to_date(*master, narrow);
    return *master;
  }
  bring_up_to_date(*master, rows->of(narrow));
  at::Tensor whole = narrow.to(at::kFloat);
  rows->of(whole).copy_(*master);
  return whole;
}

void MasterWeights::assign(const at::Tensor& tensor, const at::Tensor& values) const {
  if (const at::Tensor* exact = frozen_.exact_of(tensor)) return copy_into(*exact, values);
  const at::Tensor* master = master_of(tensor);
  if (master == nullptr) return;
  const std::optional<Rows>& rows = pairs_.at(tensor.unsafeGetTensorImpl()).rows;
  if (!rows || values.sizes() == master->sizes()) {
    if (storage_of(values) != storage_of(*master)) copy_into(*master, values);
  } else {
    copy_into(*master, rows->of(values));
  }
}

void MasterWeights::keep_rows(const at::Tensor& tensor, Rows rows) {
  if (master_of(tensor) == nullptr || rows == Rows::all_of(tensor)) return;
  pairs_.at(tensor.unsafeGetTensorImpl()) = {tensor, rows.of(precise(tensor)).clone(), rows};
}

void MasterWeights::keep_whole(const at::Tensor& tensor, const at::Tensor& values) {
  if (master_of(tensor) != nullptr) pairs_.at(tensor.unsafeGetTensorImpl()) = {tensor, values};
}

bool MasterWeights::steps_in_float32(const at::Tensor& tensor) const {
  const at::ScalarType type = tensor.scalar_type();
  if (type != at::kBFloat16) return type == at::kHalf;
  return settings_.master_weights ||
         (settings_.stochastic_rounding && !self_rounded_.contains(tensor.unsafeGetTensorImpl()));
}

void MasterWeights::widen_gradient(const at::Tensor& tensor) const {
  if (!c10::isReducedFloatingType(tensor.scalar_type())) return;
  at::Tensor& gradient = tensor.mutable_grad();
  // LibTorch cannot add sparse 16-bit tensors.
  if (gradient.defined() && (steps_in_float32(tensor) || gradient.is_sparse()))
    gradient = converted(gradient, at::kFloat);
}

Float32View::Float32View(const MasterWeights& masters, const std::vector<at::Tensor>& tensors)
    : masters_(masters) {
  std::vector<at::Tensor> sources;
  for (const at::Tensor& tensor : tensors) {
    if (!masters.steps_in_float32(tensor)) continue;
    swaps_.push_back({tensor, tensor.variable_data()});
    sources.push_back(masters.precise(tensor));
  }
  const std::vector<at::Tensor> wide = converted_together(sources, at::kFloat);
  for (size_t index = 0; index < wide.size(); ++index) swaps_[index].tensor.set_data(wide[index]);
}

Float32View::~Float32View() {
  for (const auto& [tensor, narrow] : swaps_) {
    const at::Tensor wide = tensor.variable_data();
    // A tied tensor is listed twice.
    if (wide.scalar_type() == narrow.scalar_type()) continue;
    copy_into(narrow, wide);
    tensor.set_data(narrow);
    masters_.assign(tensor, wide);
  }
}

void Float32View::round_stochastically(uint64_t seed) const {
  for (const auto& [tensor, narrow] : swaps_) {
    if (narrow.scalar_type() != at::kBFloat16 || narrow.layout() != at::kStrided) continue;
    seed = mix(seed, 0);
    detail::round_stochastically(tensor.variable_data(),
                                 rounding_noise({{tensor.numel(), seed}}, tensor.device()));
  }
}

}  // namespace fulmen::detail
