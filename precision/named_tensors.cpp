#include <fulmen/core/name_patterns.h>
#include <fulmen/core/text.h>
#include <fulmen/precision/layers.h>
#include <fulmen/precision/named_tensors.h>
#include <torch/nn/module.h>

namespace fulmen::detail {
namespace {

bool is_batch_norm(const torch::nn::Module& module) {
  // The buffer catches a user's subclass; the name catches a layer that tracks no statistics.
  return module.named_buffers(/*recurse=*/false).contains("running_var") ||
         class_name(typeid(module)).starts_with("BatchNorm");
}

struct TensorSearch {
  void visit(const torch::nn::Module& module, const std::string& prefix, bool is_kept) {
    auto own = module.named_parameters(/*recurse=*/false).items();
    for (const auto& buffer : module.named_buffers(/*recurse=*/false)) own.push_back(buffer);
    std::vector<at::Tensor> named;
    for (const auto& item : own) {
      if (patterns.matches(prefix + item.key())) named.push_back(item.value());
    }
    const bool goes_whole = batch_norms == BatchNorms::all_included ||
                            (batch_norms == BatchNorms::together && !named.empty());
    if (is_kept || (goes_whole && is_batch_norm(module))) {
      for (const auto& item : own) found.push_back(item.value());
    } else {
      found.insert(found.end(), named.begin(), named.end());
    }
    for (const auto& child : module.named_children()) {
      const std::string name = prefix + child.key();
      visit(*child.value(), name + ".", patterns.matches(name) || is_kept);
    }
  }

  NamePatterns patterns;
  BatchNorms batch_norms;
  std::vector<at::Tensor> found;
};

}  // namespace

std::vector<at::Tensor> tensors_named_by(const torch::nn::Module& model,
                                         const std::vector<std::string>& patterns,
                                         std::string_view option, BatchNorms batch_norms) {
  TensorSearch search{NamePatterns(patterns), batch_norms};
  search.visit(model, "", /*is_kept=*/false);
  search.patterns.refuse_unmatched(option, "no tensor or module of the model");
  std::erase_if(search.found, [](const at::Tensor& tensor) { return !tensor.defined(); });
  return search.found;
}

std::vector<at::Tensor> kept_in_float32(const torch::nn::Module& model,
                                        std::vector<std::string> patterns, BatchNorms batch_norms) {
  std::erase(patterns, kInputsLayer);
  return tensors_named_by(model, patterns, "amp.keep_fp32", batch_norms);
}

std::vector<at::Tensor> tensors_of_batch_norms(const torch::nn::Module& model) {
  return tensors_named_by(model, {}, "", BatchNorms::all_included);
}

}  // namespace fulmen::detail
