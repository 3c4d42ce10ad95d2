#include <fmt/format.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/checkpoint/frozen_weights.h>
#include <fulmen/trainer/weights.h>
#include <torch/nn/module.h>

namespace fulmen::detail {
namespace {

constexpr const char* kFrozenPart = "fulmen_frozen";

}  // namespace

bool needs_base(const State& weights) { return !weights.part(kFrozenPart).empty(); }

State with_base(State weights, const torch::nn::Module& base, const std::string& source) {
  const State wanted = weights.part(kFrozenPart);
  if (wanted.empty()) return weights;
  const State own = weights_of(base);
  std::vector<std::string> others;
  for (const auto& [name, checksum] : wanted.texts()) {
    if (own.contains(name) && checksum_of(own.tensor(name)) == checksum) {
      weights.set_tensor(name, own.tensor(name));
    } else {
      others.push_back(name);
    }
  }
  if (!others.empty()) {
    throw InputError(printable(fmt::format(
        "{}: leaves out {} frozen weights, and the model lacks {} of them or has other values, "
        "such "
        "as '{}'. Give it the base that it was trained on: the same model file, pretrained folder "
        "or weights_path.",
        source, wanted.texts().size(), others.size(), others.front())));
  }
  weights.erase_part(kFrozenPart);
  return weights;
}

void FrozenWeights::note_base(const torch::nn::Module& module, const State& to_load) {
  for (const auto& item : module.named_parameters()) {
    const at::Tensor& own = item.value();
    if (!own.defined() || own.requires_grad() || own.layout() != at::kStrided) continue;
    if (!to_load.contains(item.key()) || same_bits(to_load.tensor(item.key()), own))
      checksums_[item.key()].of_base = checksum_of(own);
  }
}

void FrozenWeights::note_start(const State& weights) {
  for (auto& [name, checksums] : checksums_) checksums.at_start = checksum_of(weights.tensor(name));
}

State FrozenWeights::left_out_of(State weights) const {
  for (const auto& [name, checksums] : checksums_) {
    // A hook may have thawed it, or written to it, as to a target network.
    if (checksum_of(weights.tensor(name)) != checksums.at_start) continue;
    weights.erase(name);
    weights.set_text(fmt::format("{}.{}", kFrozenPart, name), checksums.of_base);
  }
  return weights;
}

}  // namespace fulmen::detail
