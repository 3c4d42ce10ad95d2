#include <fmt/format.h>
#include <fulmen/backend/device/transfer.h>
#include <fulmen/core/error.h>
#include <fulmen/core/text.h>
#include <fulmen/data/batch.h>

#include <algorithm>

namespace fulmen {

const at::Tensor& Batch::operator[](std::string_view name) const {
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found != entries_.end()) return found->second;
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const Entry& entry : entries_) names.push_back(entry.first);
  throw InputError(fmt::format("the model reads '{}' from a batch that has no such tensor. {}",
                               name, detail::suggest(name, names)));
}

at::Tensor Batch::on_host(std::string_view name) const {
  const auto found = std::ranges::find(originals_, name, &Entry::first);
  return (found != originals_.end() ? found->second : (*this)[name]).cpu();
}

bool Batch::contains(std::string_view name) const {
  return std::ranges::find(entries_, name, &Entry::first) != entries_.end();
}

void Batch::set(std::string name, at::Tensor tensor) {
  // A tensor keeps its original under another name.
  const auto original = std::ranges::find_if(
      originals_, [&](const Entry& entry) { return (*this)[entry.first].is_same(tensor); });
  const at::Tensor kept = original != originals_.end() ? original->second : at::Tensor();
  std::erase_if(originals_, [&](const Entry& entry) { return entry.first == name; });
  if (kept.defined()) originals_.emplace_back(name, kept);
  const auto found = std::ranges::find(entries_, name, &Entry::first);
  if (found != entries_.end()) {
    found->second = std::move(tensor);
  } else {
    entries_.emplace_back(std::move(name), std::move(tensor));
  }
}

int64_t Batch::size() const {
  for (const auto& [name, tensor] : entries_) {
    if (tensor.defined() && tensor.dim() > 0) return tensor.size(0);
  }
  return empty() ? 0 : 1;
}

Batch detail::uploaded(const Batch& batch, c10::Device device) {
  Batch result = batch;
  if (device.is_cpu()) return result;
  if (result.originals_.empty()) result.originals_ = batch.entries_;
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : batch) tensors.push_back(tensor);
  upload(tensors, device);
  for (size_t index = 0; index < tensors.size(); ++index)
    result.entries_[index].second = tensors[index];
  return result;
}

Batch detail::on_host(const Batch& batch) {
  Batch result;
  for (const auto& [name, tensor] : batch)
    result.set(name, tensor.defined() ? batch.on_host(name) : tensor);
  return result;
}

Batch detail::on_cpu(const Batch& batch) {
  Batch result;
  for (const auto& [name, tensor] : batch)
    result.set(name, tensor.defined() ? tensor.cpu() : tensor);
  return result;
}

State detail::state_of_batch(const Batch& batch) {
  State state;
  size_t place = 0;
  for (const auto& [name, tensor] : batch) {
    state.set_text(fmt::format("{}.name", place), name);
    if (tensor.defined()) state.set_tensor(fmt::format("{}.tensor", place), tensor);
    ++place;
  }
  return state;
}

Batch detail::batch_of_state(const State& state) {
  Batch batch;
  for (size_t place = 0; state.contains(fmt::format("{}.name", place)); ++place) {
    const std::string key = fmt::format("{}.tensor", place);
    batch.set(state.text(fmt::format("{}.name", place)),
              state.contains(key) ? state.tensor(key) : at::Tensor());
  }
  return batch;
}

Batch detail::transformed(
    Batch batch, c10::function_ref<at::Tensor(const std::string&, const at::Tensor&)> convert) {
  for (auto& [name, tensor] : batch.entries_) tensor = convert(name, tensor);
  return batch;
}

}  // namespace fulmen
