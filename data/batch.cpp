#include <fmt/format.h>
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

bool Batch::contains(std::string_view name) const {
  return std::ranges::find(entries_, name, &Entry::first) != entries_.end();
}

void Batch::set(std::string name, at::Tensor tensor) {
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

}  // namespace fulmen
