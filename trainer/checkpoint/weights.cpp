#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/formats/torch_file.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>
#include <fulmen/trainer/weights.h>
#include <torch/nn/module.h>

#include <set>
#include <unordered_set>

namespace fulmen {
namespace {

namespace fs = std::filesystem;

// DistributedDataParallel and torch.compile each add a word to the names of what they wrap.
State unwrapped(const State& weights, const State& own) {
  State plain;
  for (const auto& [name, tensor] : weights.tensors()) {
    std::vector<std::string> parts = detail::split(name, '.');
    std::string fitting = name;
    while (!own.contains(fitting)) {
      auto wrapper = std::ranges::find(parts, "_orig_mod");
      if (wrapper == parts.end()) wrapper = std::ranges::find(parts, "module");
      if (wrapper == parts.end()) break;
      parts.erase(wrapper);
      fitting = fmt::format("{}", fmt::join(parts, "."));
    }
    plain.set_tensor(own.contains(fitting) && !weights.contains(fitting) ? fitting : name, tensor);
  }
  return plain;
}

// The start of the file's names after which most of them are the model's, if that is any gain.
std::string prefix_advice(const State& own, const State& given) {
  std::map<std::string, int> fits = {{"", 0}};
  for (const auto& [name, tensor] : given.tensors()) {
    for (size_t start = 0; start != std::string::npos;) {
      if (own.contains(name.substr(start))) ++fits[name.substr(0, start)];
      start = name.find('.', start);
      if (start != std::string::npos) ++start;
    }
  }
  const int most =
      std::ranges::max_element(fits, {}, [](const auto& fit) { return fit.second; })->second;
  if (most == fits[""]) return "";
  std::erase_if(fits, [&](const auto& fit) { return fit.second < most; });
  std::vector<std::string> prefixes;
  for (const auto& [prefix, count] : fits) {
    if (prefixes.size() < 3) prefixes.push_back("'weights_prefix: " + prefix + "'");
  }
  return fmt::format("The model's names are in it under a prefix: set {}.",
                     fmt::join(prefixes, " or "));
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
    // As in PyTorch: many published files are older than batch norm's counter.
    if (!supplied.contains(tensor.unsafeGetTensorImpl()) &&
        !name.ends_with("num_batches_tracked")) {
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

State read_weights(const fs::path& path, const std::string& prefix) {
  return detail::read_weights_from(path, prefix, /*borrows=*/false);
}

State detail::read_weights_from(const fs::path& path, const std::string& prefix, bool borrows) {
  const std::string part = prefix.ends_with('.') ? prefix.substr(0, prefix.size() - 1) : prefix;
  State all;
  if (detail::is_torch_file(path)) {
    all = detail::read_torch_file(path, part);
  } else if (const detail::SafetensorsFile file(path); detail::is_checkpoint(file)) {
    all = detail::read_checkpoint(file, detail::Contents::weights, borrows).part("model");
  } else {
    all = file.read({}, [borrows](const std::string& /*name*/) { return borrows; });
  }
  if (part.empty()) return all;
  if (State inside = all.part(part); !inside.tensors().empty()) return inside;
  std::set<std::string> starts;
  for (const auto& [name, tensor] : all.tensors()) {
    if (starts.size() < 8) starts.insert(name.substr(0, name.find('.')) + ".");
  }
  throw OptionError(
      "weights_prefix",
      fmt::format("is '{}', but no name in {} starts with that. {}", prefix, path.string(),
                  detail::suggest(prefix, {starts.begin(), starts.end()})));
}

void load_weights(const torch::nn::Module& module, const State& weights, const std::string& source,
                  bool strict) {
  const State own = detail::weights_of(module);
  const State given = unwrapped(detail::with_base(weights, module, source), own);
  std::map<std::string, at::Tensor> fitting = given.tensors();
  std::erase_if(fitting, [&](const auto& entry) {
    return !own.contains(entry.first) || own.tensor(entry.first).sizes() != entry.second.sizes();
  });
  std::vector<std::string> problems = misfits(own, given);
  const std::string advice = problems.empty() ? "" : prefix_advice(own, given);
  if (!problems.empty() && (strict || fitting.empty())) {
    constexpr size_t kShown = 4;
    if (const size_t count = problems.size(); count > kShown) {
      problems.resize(kShown);
      problems.push_back(fmt::format("and {} more", count - kShown));
    }
    std::string usual = "Use the model options that it was made with.";
    if (!fitting.empty())
      usual += " To load what fits, pass it as weights_path with 'weights_strict: false'.";
    throw InputError(fmt::format("{}: does not fit the model: {}. {}", source,
                                 fmt::join(problems, "; "), advice.empty() ? usual : advice));
  }
  for (const auto& [name, tensor] : fitting) detail::copy_into(own.tensor(name), tensor);
  if (problems.empty()) return;
  warn(detail::printable(fmt::format("{}: loaded {} tensors, and left these out:\n  {}{}", source,
                                     fitting.size(), fmt::join(problems, "\n  "),
                                     advice.empty() ? "" : "\n" + advice)));
}

}  // namespace fulmen
