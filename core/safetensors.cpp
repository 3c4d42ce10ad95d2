#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/safetensors.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <bit>
#include <cstring>

namespace fulmen {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

using Json = nlohmann::json;
using DtypeName = std::pair<std::string_view, at::ScalarType>;

constexpr const char* kMetadata = "__metadata__";
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr DtypeName kDtypes[] = {
    {"F64", at::kDouble}, {"F32", at::kFloat},       {"F16", at::kHalf},   {"BF16", at::kBFloat16},
    {"I64", at::kLong},   {"I32", at::kInt},         {"I16", at::kShort},  {"I8", at::kChar},
    {"U64", at::kUInt64}, {"U32", at::kUInt32},      {"U16", at::kUInt16}, {"U8", at::kByte},
    {"BOOL", at::kBool},  {"C64", at::kComplexFloat}};

at::Tensor read_tensor(const std::string& name, const Json& entry, std::string_view body) {
  const auto dtype_name = entry.at("dtype").get<std::string>();
  const auto* dtype = std::ranges::find(kDtypes, dtype_name, &DtypeName::first);
  if (dtype == std::end(kDtypes)) {
    throw InputError(fmt::format("'{}' has the unsupported type {}", name, dtype_name));
  }
  const auto shape = entry.at("shape").get<std::vector<int64_t>>();
  const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
  if (begin > end || end > body.size()) {
    throw InputError(fmt::format("it ends before the data of '{}'", name));
  }
  uint64_t bytes = c10::elementSize(dtype->second);
  bool valid = true;
  for (const int64_t size : shape) {
    valid = valid && size >= 0 && !__builtin_mul_overflow(bytes, size, &bytes);
  }
  if (!valid || bytes != end - begin) {
    throw InputError(fmt::format("the shape of '{}' does not fit its data", name));
  }
  at::Tensor tensor = at::empty(shape, dtype->second);
  if (bytes > 0) std::memcpy(tensor.data_ptr(), body.data() + begin, bytes);
  return tensor;
}

State parse(std::string_view bytes) {
  uint64_t header_size = 0;
  if (bytes.size() <= kLengthBytes) throw InputError("it is empty, or nearly so");
  std::memcpy(&header_size, bytes.data(), kLengthBytes);
  bytes.remove_prefix(kLengthBytes);
  if (bytes.front() != '{') throw InputError("it is in another format");
  if (header_size > bytes.size()) throw InputError("it ends inside its header");

  State state;
  const Json header = Json::parse(bytes.substr(0, header_size));
  for (const auto& [name, entry] : header.items()) {
    if (name != kMetadata) {
      state.set_tensor(name, read_tensor(name, entry, bytes.substr(header_size)));
      continue;
    }
    for (const auto& [key, text] : entry.items()) state.set_text(key, text.get<std::string>());
  }
  return state;
}

}  // namespace

State read_safetensors(const std::filesystem::path& path) {
  const std::string bytes = detail::read_file(path);
  std::string cause;
  try {
    return parse(bytes);
  } catch (const Json::exception&) {
    cause = "its header is damaged";
  } catch (const InputError& error) {
    cause = error.what();
  }
  throw InputError(
      fmt::format("{}: cannot be read as safetensors: {}. Copy it again, or write it with Python's "
                  "safetensors.torch.save_file.",
                  path.string(), cause));
}

void write_safetensors(const std::filesystem::path& path, const State& state) {
  // Widest elements first, so that every tensor is aligned for readers that map the file.
  std::vector<std::pair<std::string, at::Tensor>> tensors(state.tensors().begin(),
                                                          state.tensors().end());
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const auto& entry) { return entry.second.element_size(); });

  Json header = Json::object();
  if (!state.texts().empty()) header[kMetadata] = state.texts();
  std::vector<std::string_view> parts(2);
  size_t offset = 0;
  for (auto& [name, tensor] : tensors) {
    const auto* dtype = std::ranges::find(kDtypes, tensor.scalar_type(), &DtypeName::second);
    if (dtype == std::end(kDtypes)) {
      throw Error(fmt::format("{}: safetensors cannot hold '{}', of type {}. Convert it first.",
                              path.string(), name, c10::toString(tensor.scalar_type())));
    }
    tensor = tensor.detach().to_dense().cpu().resolve_conj().contiguous();
    header[name] = {{"dtype", dtype->first},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    parts.emplace_back(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
    offset += tensor.nbytes();
  }

  std::string text = header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.append((kLengthBytes - text.size() % kLengthBytes) % kLengthBytes, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  parts[0] = {length.data(), length.size()};
  parts[1] = text;
  detail::write_file_atomically(path, parts);
}

}  // namespace fulmen
