#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/safetensors.h>
#include <fulmen/core/torch_file.h>
#include <fulmen/trainer/checkpoint.h>
#include <fulmen/trainer/weights.h>
#include <torch/nn/module.h>

#include <unordered_set>

namespace fulmen {
namespace {

namespace fs = std::filesystem;

// DistributedDataParallel and torch.compile each put a word before every name.
State unwrapped(const State& weights, const State& own) {
  for (const char* wrapper : {"module", "_orig_mod"}) {
    const State inside = weights.part(wrapper);
    if (!inside.empty() && inside.tensors().size() == weights.tensors().size() &&
        own.part(wrapper).empty())
      return unwrapped(inside, own);
  }
  return weights;
}

std::vector<std::string> misfits(const State& wanted, const State& given) {
  std::vector<std::string> problems;
  // A tied weight needs to be in the file under only one of its names.
  std::unordered_set<const void*> supplied;
  for (const auto& [name, tensor] : given.tensors()) {
    if (!wanted.contains(name)) {
      problems.push_back(fmt::format("the model has no '{}'", name));
      continue;
    }
    const at::Tensor& own = wanted.tensor(name);
    supplied.insert(own.unsafeGetTensorImpl());
    if (own.sizes() != tensor.sizes()) {
      problems.push_back(fmt::format("'{}' is [{}] in the file but [{}] in the model", name,
                                     fmt::join(tensor.sizes(), ", "),
                                     fmt::join(own.sizes(), ", ")));
    }
  }
  for (const auto& [name, tensor] : wanted.tensors()) {
    if (!supplied.contains(tensor.unsafeGetTensorImpl())) {
      problems.push_back(fmt::format("the file lacks '{}'", name));
    }
  }
  return problems;
}

}  // namespace

State detail::weights_of(const torch::nn::Module& module) {
  State state;
  for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : tensors) state.set_tensor(item.key(), item.value());
  }
  return state;
}

State read_weights(const fs::path& path) {
  if (detail::is_torch_file(path)) return detail::read_torch_file(path);
  const State file = read_safetensors(path);
  return detail::is_checkpoint(file) ? detail::verified_checkpoint(file, path).part("model") : file;
}

void load_weights(const torch::nn::Module& module, const State& weights,
                  const std::string& source) {
  const State own = detail::weights_of(module);
  const State given = unwrapped(weights, own);
  if (std::vector<std::string> problems = misfits(own, given); !problems.empty()) {
    constexpr size_t kShown = 4;
    if (const size_t count = problems.size(); count > kShown) {
      problems.resize(kShown);
      problems.push_back(fmt::format("and {} more", count - kShown));
    }
    throw InputError(
        fmt::format("{}: does not fit the model: {}. Use the model options that it was made with.",
                    source, fmt::join(problems, "; ")));
  }
  const c10::AutoGradMode no_grad(false);
  for (const auto& [name, tensor] : given.tensors()) own.tensor(name).copy_(tensor);
}

}  // namespace fulmen
