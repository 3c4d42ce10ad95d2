#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/node.h>
#include <fulmen/core/safetensors.h>
#include <fulmen/trainer/checkpoint.h>
#include <torch/nn/module.h>

#include <unordered_set>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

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

fs::path last_checkpoint_in(const fs::path& run_dir) {
  return run_dir / "checkpoints" / "last.safetensors";
}

std::optional<fs::path> resolve_checkpoint(const fs::path& ckpt_path, const fs::path& root) {
  if (ckpt_path != "last") return ckpt_path;
  for (const fs::path& folder : version_folders(root)) {
    if (fs::exists(last_checkpoint_in(folder))) return last_checkpoint_in(folder);
  }
  return std::nullopt;
}

void write_checkpoint(const fs::path& path, State state) {
  state.set_text(kFormatVersionKey, std::to_string(kFormatVersion));
  create_folder(path.parent_path());
  write_safetensors(path, state);
}

State read_checkpoint(const fs::path& path) {
  State state = read_safetensors(path);
  if (!state.texts().contains(kFormatVersionKey)) {
    throw InputError(fmt::format(
        "{}: is not a fulmen checkpoint. To start from the weights in it, pass it as weights_path.",
        path.string()));
  }
  const std::string& version = state.text(kFormatVersionKey);
  if (Node::scalar(version).as_integer().value_or(kFormatVersion + 1) > kFormatVersion) {
    throw InputError(
        fmt::format("{}: has format version {}, and this fulmen reads up to {}. Upgrade fulmen.",
                    path.string(), version, kFormatVersion));
  }
  return state;
}

State weights_of(const torch::nn::Module& module) {
  State state;
  for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : tensors) state.set_tensor(item.key(), item.value());
  }
  return state;
}

void load_weights(const torch::nn::Module& module, const State& file, const fs::path& path) {
  const State own = weights_of(module);
  const State given = file.texts().contains(kFormatVersionKey) ? file.part("model") : file;
  if (std::vector<std::string> problems = misfits(own, given); !problems.empty()) {
    constexpr size_t kShown = 4;
    if (const size_t count = problems.size(); count > kShown) {
      problems.resize(kShown);
      problems.push_back(fmt::format("and {} more", count - kShown));
    }
    throw InputError(
        fmt::format("{}: does not fit the model: {}. Use the model options that it was made with.",
                    path.string(), fmt::join(problems, "; ")));
  }
  const c10::AutoGradMode no_grad(false);
  for (const auto& [name, tensor] : given.tensors()) own.tensor(name).copy_(tensor);
}

}  // namespace fulmen::detail
