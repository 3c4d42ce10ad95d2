#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/safetensors_file.h>

namespace fulmen::detail {
namespace {

SafetensorsHeader header_of(const MappedFile& file, const std::filesystem::path& path) {
  try {
    return SafetensorsHeader(file.bytes());
  } catch (const InputError& cause) {
    throw InputError(
        fmt::format("{}: cannot be read as safetensors: {}. Copy it again, or write it anew.",
                    path.string(), cause.what()));
  }
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : path_(path), file_(path), header_(header_of(file_, path)) {}

State SafetensorsFile::metadata() const {
  State state;
  for (const auto& [key, text] : header_.metadata) state.set_text(key, text);
  return state;
}

State SafetensorsFile::read(const std::function<bool(const std::string&)>& wanted) const {
  State state = metadata();
  for (const auto& [name, entry] : header_.tensors) {
    if (wanted && !wanted(name)) continue;
    const at::Tensor tensor = at::empty(entry.shape, entry.dtype);
    auto* next = static_cast<char*>(tensor.data_ptr());
    file_.stream(entry.data,
                 [&](std::string_view piece) { next += piece.copy(next, piece.size()); });
    state.set_tensor(name, tensor);
  }
  return state;
}

}  // namespace fulmen::detail
