#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/plugins/step/trained_parameters.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <unordered_map>

namespace fulmen::detail {

std::vector<NamedParameter> trained_parameters(const torch::nn::Module& model,
                                               torch::optim::Optimizer& optimizer,
                                               size_t optimizer_index) {
  std::unordered_map<const void*, std::string> names;
  for (const auto& [name, tensor] : parameters_of(model))
    names.emplace(tensor.unsafeGetTensorImpl(), name);

  std::vector<NamedParameter> parameters;
  std::unordered_map<const void*, const void*> group_of;
  for (auto& group : optimizer.param_groups()) {
    std::vector<at::Tensor> unique;
    for (const at::Tensor& tensor : group.params()) {
      const void* identity = tensor.unsafeGetTensorImpl();
      const std::string& name =
          names.try_emplace(identity, fmt::format("#{}-{}", optimizer_index, parameters.size()))
              .first->second;
      const auto [owner, is_new] = group_of.emplace(identity, &group);
      if (owner->second != &group) {
        throw Error(fmt::format(
            "the parameter '{}' is in two of the optimizer's groups. Keep it in one.", name));
      }
      if (!is_new) continue;
      unique.push_back(tensor);
      parameters.push_back({name, tensor});
    }
    group.params() = std::move(unique);
  }
  if (parameters.empty()) {
    throw Error(
        "the optimizer has no parameters. Register each layer with register_module, and each "
        "tensor with register_parameter.");
  }
  return parameters;
}

bool trains_exactly(const torch::optim::Optimizer& optimizer,
                    const std::vector<NamedParameter>& parameters) {
  auto expected = parameters.begin();
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& tensor : group.params()) {
      if (expected == parameters.end() || !tensor.is_same(expected->tensor)) return false;
      ++expected;
    }
  }
  return expected == parameters.end();
}

std::vector<NamedParameter> parameters_of(const torch::nn::Module& model) {
  std::vector<NamedParameter> parameters;
  for (const auto& item : model.named_parameters())
    parameters.push_back({item.key(), item.value()});
  return parameters;
}

std::vector<at::Tensor> buffers_of(const torch::nn::Module& model) {
  // Not `buffers()`, which spells out every nested name: this runs once per window.
  std::vector<at::Tensor> buffers = model.named_buffers(/*recurse=*/false).values();
  for (const auto& child : model.children()) {
    const std::vector<at::Tensor> nested = buffers_of(*child);
    buffers.insert(buffers.end(), nested.begin(), nested.end());
  }
  return buffers;
}

}  // namespace fulmen::detail
