#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/precision/float32_layers.h>
#include <fulmen/precision/named_tensors.h>
#include <fulmen/precision/operand_types.h>

namespace fulmen::detail {
namespace {

// A pattern that matches only this name.
std::string pattern_for(const std::string& name) {
  std::string pattern;
  for (const char letter : name) {
    if (std::string_view("*?[\\(").find(letter) != std::string_view::npos) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

std::string as_yaml(const std::string& pattern) {
  const auto is_plain_letter = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '.';
  };
  // "0.1" and "null" would not be read as text.
  const bool is_plain_name = std::ranges::all_of(pattern, is_plain_letter) && pattern != "null" &&
                             std::isalpha(static_cast<unsigned char>(pattern.front())) != 0;
  return is_plain_name ? pattern : fmt::format("{:?}", pattern);
}

}  // namespace

void Float32Layers::attach(const torch::nn::Module& model,
                           const std::vector<std::string>& patterns) {
  layers_.list(model);
  patterns_ = patterns;
  if (patterns.empty()) return;
  if (std::ranges::count(patterns, kInputsLayer) > 0) layers_.inputs().float32_from = 0;
  for (const at::Tensor& tensor : kept_in_float32(model, patterns, BatchNorms::apart)) {
    named_.insert(identity_of(tensor));
    if (Layer* layer = layers_.of(tensor)) layer->float32_from = 0;
  }
}

bool Float32Layers::names_one_of(const Operands& operands) const {
  bool found = false;
  if (named_.empty()) return found;
  for_each_float(operands, [&](const at::Tensor& tensor) {
    found = found || named_.contains(identity_of(tensor));
  });
  return found;
}

void Float32Layers::add(Layer& layer, int64_t operation) {
  layer.float32_from = operation;
  overflowed_.insert(layer.name);
}

void Float32Layers::adopt(const std::string& names, int64_t next_operation) {
  for (const std::string& name : split(names, '\n')) {
    Layer* layer = layers_.named(name);
    if (layer != nullptr && layer->float32_from == Layer::kNever) add(*layer, next_operation);
  }
  announce();
}

std::string Float32Layers::names() const { return fmt::format("{}", fmt::join(overflowed_, "\n")); }

void Float32Layers::announce() {
  if (std::exchange(announced_, count()) == count()) return;
  std::vector<std::string> listed = patterns_;
  for (const std::string& name : overflowed_) listed.push_back(pattern_for(name));
  std::ranges::transform(listed, listed.begin(), as_yaml);
  note(fmt::format(
      "note: {} layer(s) overflowed float16 in the forward pass, and now compute in float32. This "
      "line does so from the start:\namp: {{ keep_fp32: [{}] }}",
      count(), fmt::join(listed, ", ")));
}

}  // namespace fulmen::detail
