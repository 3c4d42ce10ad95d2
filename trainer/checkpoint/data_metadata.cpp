#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/checkpoint/data_metadata.h>

#include <charconv>

namespace fulmen::detail {
namespace {

constexpr const char* kTextsPart = "fulmen_text";
constexpr const char* kTensorsPart = "fulmen_tensor";
constexpr std::pair<const char*, at::ScalarType> kMetadataTypes[] = {
    {"int64", at::kLong}, {"float64", at::kDouble}, {"uint8", at::kByte}};

// As in "int64 2 3 00ff...": the type, the sizes, and the bytes.
std::string tensor_as_text(const at::Tensor& tensor) {
  const auto* type = std::ranges::find(kMetadataTypes, tensor.scalar_type(),
                                       [](const auto& one) { return one.second; });
  if (type == std::end(kMetadataTypes))
    return tensor_as_text(tensor.to(tensor.is_floating_point() ? at::kDouble : at::kLong));
  const at::Tensor stored = as_stored(tensor);
  const std::span bytes(static_cast<const uint8_t*>(stored.const_data_ptr()), stored.nbytes());
  std::string text = type->first;
  for (const int64_t size : tensor.sizes()) text += fmt::format(" {}", size);
  return fmt::format("{} x{:02x}", text, fmt::join(bytes, ""));
}

at::Tensor tensor_of_text(const std::string& text) {
  const std::vector<std::string> words = split(text, ' ');
  const auto* type = std::ranges::find_if(
      kMetadataTypes, [&](const auto& one) { return text.starts_with(one.first); });
  const bool is_sound = words.size() >= 2 && type != std::end(kMetadataTypes);
  std::vector<int64_t> shape;
  double digits = is_sound ? 2.0 * static_cast<double>(c10::elementSize(type->second)) : 0;
  for (size_t word = 1; word + 1 < words.size(); ++word) {
    uint32_t size = 0;
    std::from_chars(words[word].data(), words[word].data() + words[word].size(), size);
    digits *= static_cast<double>(shape.emplace_back(size));
  }
  if (!is_sound || digits + 1 != static_cast<double>(words.back().size()))
    throw InputError("its record of the data is damaged. Export the weights again.");
  at::Tensor tensor = at::empty(shape, type->second);
  const char* next = words.back().data() + 1;
  for (uint8_t& byte : std::span(static_cast<uint8_t*>(tensor.data_ptr()), tensor.nbytes())) {
    byte = 0;
    next = std::next(next, 2);
    std::from_chars(next - 2, next, byte, 16);
  }
  return tensor;
}

}  // namespace

State metadata_of_data(const State& checkpoint) {
  State kept;
  for (const char* part : {"data", "fixed"}) kept.set_part(part, checkpoint.part(part));
  // Other data modules may keep anything in their state.
  if (!kept.contains("data.split_seed") && !kept.contains("data.text.passages")) return {};
  // The header of a file is limited. A held-out sample that is not listed counts as trained on.
  constexpr int64_t kMostHeldOut = 1'000'000;
  for (const std::string side : {"trained", "val", "test"}) {
    if (const std::string key = "data.split." + side; kept.contains(key))
      kept.set_tensor(key, kept.tensor(key).slice(0, 0, side == "trained" ? 0 : kMostHeldOut));
  }
  State metadata;
  for (const auto& [name, text] : kept.texts())
    metadata.set_text(fmt::format("{}.{}", kTextsPart, escape_stray_bytes(name)),
                      escape_stray_bytes(text));
  for (const auto& [name, tensor] : kept.tensors())
    metadata.set_text(fmt::format("{}.{}", kTensorsPart, escape_stray_bytes(name)),
                      tensor_as_text(tensor));
  return metadata;
}

State data_of_metadata(const State& metadata) {
  State state;
  for (const State texts = metadata.part(kTextsPart); const auto& [name, text] : texts.texts())
    state.set_text(restore_stray_bytes(name), restore_stray_bytes(text));
  for (const State tensors = metadata.part(kTensorsPart);
       const auto& [name, text] : tensors.texts())
    state.set_tensor(restore_stray_bytes(name), tensor_of_text(text));
  return state;
}

}  // namespace fulmen::detail
