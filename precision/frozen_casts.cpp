#include <fulmen/backend/kernels/flat_values.h>
#include <fulmen/core/file_backed.h>
#include <fulmen/precision/frozen_casts.h>
#include <fulmen/precision/master_weights.h>

namespace fulmen::detail {

void FrozenCasts::choose(const std::vector<at::Tensor>& weights) {
  for (const at::Tensor& tensor : weights) {
    if (tensor.requires_grad()) continue;
    weights_[tensor.unsafeGetTensorImpl()] = {tensor};
    if (tensor.is_cpu()) spill(tensor);
  }
}

void FrozenCasts::update() {
  std::erase_if(weights_, [](const auto& entry) {
    const Weight& weight = entry.second;
    if (!weight.tensor.requires_grad() && !weight.tensor.grad().defined()) return false;
    restore(weight);
    bring_into_memory(weight.tensor);
    return true;
  });
  for (auto& [identity, weight] : weights_) {
    if (weight.exact.defined()) continue;
    const at::Tensor values = weight.tensor.variable_data();
    weight.tensor.set_data(converted(values, at::kBFloat16));
    weight.exact = values.cpu();
    spill(weight.exact);
    drop_spilled_pages({static_cast<const char*>(weight.exact.const_data_ptr()), 1});
  }
}

void FrozenCasts::restore(const Weight& weight) {
  if (!weight.exact.defined()) return;
  bring_up_to_date(weight.exact, weight.tensor.variable_data().cpu());
  weight.tensor.set_data(weight.exact.to(weight.tensor.device()));
}

void FrozenCasts::release() {
  for (const auto& [identity, weight] : weights_) restore(weight);
  weights_.clear();
}

const at::Tensor* FrozenCasts::exact_of(const at::Tensor& tensor) const {
  const auto found = weights_.find(tensor.unsafeGetTensorImpl());
  return found != weights_.end() && found->second.exact.defined() ? &found->second.exact : nullptr;
}

}  // namespace fulmen::detail
