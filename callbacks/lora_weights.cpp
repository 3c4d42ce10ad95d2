#include <fulmen/callbacks/lora_weights.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/json_file.h>

namespace fulmen::detail {
namespace {

constexpr const char* kLayoutKey = "fulmen_lora";

}  // namespace

State LoraLayout::to_state() const {
  const Json layout = {
      {"alpha", alpha}, {"dropout", dropout}, {"layers", layers}, {"saved", saved_modules}};
  State state;
  state.set_text(kLayoutKey, layout.dump());
  return state;
}

std::optional<LoraLayout> lora_layout_of(const State& weights) {
  if (!weights.contains(kLayoutKey)) return std::nullopt;
  try {
    const Json layout = Json::parse(weights.text(kLayoutKey));
    return LoraLayout{layout.at("alpha").get<double>(), layout.at("dropout").get<double>(),
                      layout.at("layers").get<std::map<std::string, bool>>(),
                      layout.at("saved").get<std::vector<std::string>>()};
  } catch (const Json::exception&) {
    throw InputError("the list of LoRA's adapters is damaged. Use another checkpoint.");
  }
}

at::Tensor merged_weight(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b,
                         double alpha, bool is_transposed) {
  const at::ScalarType wide = c10::promoteTypes(weight.scalar_type(), at::kFloat);
  const at::Tensor change = b.to(wide).mm(a.to(wide)).mul(alpha / static_cast<double>(a.size(0)));
  return weight.add(is_transposed ? change.t() : change).to(weight.scalar_type());
}

State with_adapters_merged(State weights) {
  const std::optional<LoraLayout> layout = lora_layout_of(weights);
  if (!layout) return weights;
  for (const auto& [name, is_transposed] : layout->layers) {
    const State layer = weights.part(name);
    weights.set_tensor(name + ".weight",
                       merged_weight(layer.tensor("weight"), layer.tensor("lora_A.weight"),
                                     layer.tensor("lora_B.weight"), layout->alpha, is_transposed));
  }
  return without_adapters(std::move(weights));
}

State without_adapters(State weights) {
  const LoraLayout layout = lora_layout_of(weights).value_or(LoraLayout());
  for (const auto& [name, is_transposed] : layout.layers) {
    weights.erase_part(name + ".lora_A");
    weights.erase_part(name + ".lora_B");
  }
  weights.erase(kLayoutKey);
  return weights;
}

}  // namespace fulmen::detail
