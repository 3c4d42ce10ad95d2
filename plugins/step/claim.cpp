#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/plugins/step/claim.h>

#include <mutex>
#include <unordered_map>

namespace fulmen::detail {
namespace {

struct Owners {
  std::mutex mutex;
  std::unordered_map<const void*, const Claim*> by_tensor;
};

Owners& owners() {
  // Never destroyed, since a plugin with static storage may outlive it.
  static auto* const kOwners = new Owners;
  return *kOwners;
}

}  // namespace

void Claim::add(const std::vector<NamedParameter>& parameters) {
  const std::scoped_lock lock(owners().mutex);
  for (const auto& [name, tensor] : parameters) {
    const auto [owner, is_new] = owners().by_tensor.emplace(tensor.unsafeGetTensorImpl(), this);
    if (owner->second != this) {
      throw Error(fmt::format(
          "the parameter '{}' already belongs to another precision plugin. A model or an "
          "optimizer can have only one at a time: destroy the other first.",
          name));
    }
    if (is_new) tensors_.push_back(tensor);
  }
}

bool Claim::is_held(const at::Tensor& tensor) {
  const std::scoped_lock lock(owners().mutex);
  return owners().by_tensor.contains(tensor.unsafeGetTensorImpl());
}

void Claim::release() {
  const std::scoped_lock lock(owners().mutex);
  for (const at::Tensor& tensor : tensors_) owners().by_tensor.erase(tensor.unsafeGetTensorImpl());
  tensors_.clear();
}

}  // namespace fulmen::detail
