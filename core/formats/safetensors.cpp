#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/formats/safetensors_file.h>
#include <fulmen/core/tensor_encoding.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>

namespace fulmen {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

constexpr size_t kLengthBytes = sizeof(uint64_t);

std::string header_text(const NamedTensors& tensors, const State& state,
                        const std::filesystem::path& path) {
  const auto refuse = [&](const std::string& what) {
    throw Error(fmt::format("{}: safetensors cannot hold {}.", path.string(), what));
  };
  nlohmann::json header = nlohmann::json::object();
  if (!state.texts().empty()) header[std::string(detail::kMetadataKey)] = state.texts();
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto dtype = detail::safetensors_name_of(tensor.scalar_type());
    if (!dtype)
      refuse(fmt::format("'{}', of type {}. Convert it first", name,
                         c10::toString(tensor.scalar_type())));
    if (name == detail::kMetadataKey) refuse(fmt::format("a tensor called {}. Rename it", name));
    header[name] = {{"dtype", *dtype},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const nlohmann::json::type_error&) {
    refuse("a name or a text that is not UTF-8. Keep such bytes in a tensor");
  }
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  if (text.size() > detail::kMaxHeaderBytes)
    refuse(fmt::format("{} bytes of names and text. Keep long texts in tensors", text.size()));
  return text;
}

}  // namespace

State read_safetensors(const std::filesystem::path& path) {
  return detail::SafetensorsFile(path).read();
}

void write_safetensors(const std::filesystem::path& path, const State& state) {
  NamedTensors tensors;
  for (const auto& [name, tensor] : state.tensors())
    tensors.emplace_back(name, detail::as_stored(tensor));
  // Widest elements first, so that every tensor is aligned for readers that map the file.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& entry) { return entry.second.element_size(); });

  const std::string header = header_text(tensors, state, path);
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{header.size()});
  std::vector<std::string_view> parts = {{length.data(), length.size()}, header};
  for (const auto& [name, tensor] : tensors) parts.push_back(detail::bytes_of(tensor));
  detail::write_file_atomically(path, parts);
}

}  // namespace fulmen
