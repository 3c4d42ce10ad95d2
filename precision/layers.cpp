#include <fulmen/precision/layers.h>
#include <fulmen/precision/operand_types.h>
#include <torch/nn/module.h>

namespace fulmen::detail {

const void* identity_of(const at::Tensor& tensor) {
  return tensor.is_view() ? tensor._base().unsafeGetTensorImpl() : tensor.unsafeGetTensorImpl();
}

void Layers::list(const torch::nn::Module& model) {
  const auto add = [this](const std::string& path, const torch::nn::Module& module) {
    for (const auto& parameter : module.named_parameters(/*recurse=*/false)) {
      if (!parameter->defined()) continue;
      std::string name = path;
      if (path.empty() || !module.children().empty())
        name += (path.empty() ? "" : ".") + parameter.key();
      Layer& layer = by_name_.try_emplace(name, Layer{name}).first->second;
      by_parameter_.try_emplace(identity_of(*parameter), *parameter, &layer);
    }
  };
  add("", model);
  for (const auto& module : model.named_modules("", /*include_self=*/false))
    add(module.key(), *module.value());
}

Layer* Layers::of(const at::Tensor& tensor) const {
  const auto found = by_parameter_.find(identity_of(tensor));
  return found != by_parameter_.end() ? found->second.second : nullptr;
}

Layer* Layers::of(const Operands& operands) const {
  Layer* first = nullptr;
  for_each_float(operands, [&](const at::Tensor& tensor) {
    if (first == nullptr) first = of(tensor);
  });
  return first;
}

Layer* Layers::named(const std::string& name) {
  if (name == kInputsLayer) return &inputs();
  const auto found = by_name_.find(name);
  return found != by_name_.end() ? &found->second : nullptr;
}

}  // namespace fulmen::detail
