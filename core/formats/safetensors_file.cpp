#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/safetensors_file.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>

namespace fulmen::detail {
namespace {

using DtypeName = std::pair<std::string_view, c10::ScalarType>;

constexpr size_t kMaxDimensions = 64;
constexpr size_t kMaxHeaderEntries = 1'000'000;
constexpr DtypeName kDtypes[] = {
    {"F64", at::kDouble}, {"F32", at::kFloat},       {"F16", at::kHalf},   {"BF16", at::kBFloat16},
    {"I64", at::kLong},   {"I32", at::kInt},         {"I16", at::kShort},  {"I8", at::kChar},
    {"U64", at::kUInt64}, {"U32", at::kUInt32},      {"U16", at::kUInt16}, {"U8", at::kByte},
    {"BOOL", at::kBool},  {"C64", at::kComplexFloat}};

// Takes the JSON event by event, so that a header of any other form is refused before it has taken
// up memory. Depth 1 holds the names, depth 2 one entry's fields, and depth 3 a list of numbers.
class HeaderReader final : public nlohmann::json::json_sax_t {
 public:
  HeaderReader(SafetensorsHeader& header, std::string_view body) : header_(header), body_(body) {}

  bool start_object(size_t /*size*/) override {
    dtype_.clear();
    lists_.clear();
    return ++depth_ <= 2;
  }
  bool end_object() override {
    if (--depth_ == 1 && name_ != kMetadataKey) add_tensor();
    return true;
  }
  bool key(std::string& text) override {
    (depth_ == 1 ? name_ : field_) = std::move(text);
    if (header_.tensors.size() + header_.metadata.size() > kMaxHeaderEntries)
      throw InputError(fmt::format("it lists more than {} entries", kMaxHeaderEntries));
    return true;
  }
  bool string(std::string& text) override {
    if (depth_ != 2) return false;
    if (name_ == kMetadataKey) return header_.metadata.emplace(field_, std::move(text)).second;
    if (field_ == "dtype") dtype_ = std::move(text);
    return true;
  }
  bool start_array(size_t /*size*/) override {
    return ++depth_ == 3 && (field_ == "shape" || field_ == "data_offsets") &&
           lists_.try_emplace(field_).second;
  }
  bool end_array() override { return --depth_ == 2; }
  bool number_unsigned(uint64_t value) override {
    if (depth_ != 3 || !std::in_range<int64_t>(value)) return false;
    lists_[field_].push_back(static_cast<int64_t>(value));
    return lists_[field_].size() <= kMaxDimensions;
  }
  bool null() override { return depth_ == 1 && name_ == kMetadataKey; }

  bool boolean(bool /*value*/) override { return false; }
  bool number_integer(int64_t /*value*/) override { return false; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return false; }
  bool binary(binary_t& /*value*/) override { return false; }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  void add_tensor() {
    const auto* dtype = std::ranges::find(kDtypes, dtype_, &DtypeName::first);
    if (dtype == std::end(kDtypes))
      throw InputError(fmt::format("'{:.200}' has the unsupported type '{:.20}'", name_, dtype_));
    const std::vector<int64_t>& offsets = lists_["data_offsets"];
    if (!lists_.contains("shape") || offsets.size() != 2 || offsets[0] > offsets[1])
      throw InputError(fmt::format("the entry of '{:.200}' is damaged", name_));
    if (offsets[1] > std::ssize(body_))
      throw InputError(fmt::format("it is cut off before the end of '{:.200}'", name_));

    // Sizes of 0 are left out of the product, since strides must not overflow either.
    auto bytes = static_cast<int64_t>(c10::elementSize(dtype->second));
    std::vector<int64_t>& shape = lists_["shape"];
    const bool overflows = std::ranges::any_of(shape, [&](int64_t size) {
      return __builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes);
    });
    if (std::ranges::count(shape, 0) > 0) bytes = 0;
    if (overflows || bytes != offsets[1] - offsets[0])
      throw InputError(fmt::format("the shape of '{:.200}' does not fit its data", name_));
    SafetensorsHeader::Entry entry{dtype->second, std::move(shape),
                                   body_.substr(offsets[0], bytes)};
    if (!header_.tensors.emplace(name_, std::move(entry)).second)
      throw InputError(fmt::format("it lists '{:.200}' twice", name_));
  }

  SafetensorsHeader& header_;
  std::string_view body_;
  int depth_ = 0;
  std::string name_;
  std::string field_;
  std::string dtype_;
  std::map<std::string, std::vector<int64_t>> lists_;
};

// Tensors that shared their bytes could claim many times the file's size in memory.
void check_tensors_fill(const SafetensorsHeader& header, std::string_view body) {
  std::vector<std::pair<const char*, size_t>> stretches;
  stretches.reserve(header.tensors.size());
  for (const auto& [name, entry] : header.tensors)
    stretches.emplace_back(entry.data.data(), entry.data.size());
  std::ranges::sort(stretches);
  for (const auto& [start, size] : stretches) {
    if (start != body.data()) throw InputError("its tensors overlap or leave gaps");
    body.remove_prefix(size);
  }
  if (!body.empty()) throw InputError("it goes on after its last tensor");
}

// Checks that the entries fill the file exactly. Throws InputError with the bare cause.
SafetensorsHeader parse_safetensors_header(std::string_view file) {
  uint64_t size = 0;
  if (file.size() <= sizeof size) throw InputError(file.empty() ? "it is empty" : "it is cut off");
  if (file.starts_with("version https://git-lfs"))
    throw InputError("it is a Git LFS pointer, which 'git lfs pull' replaces with the data");
  std::memcpy(&size, file.data(), sizeof size);
  file.remove_prefix(sizeof size);
  if (file.front() != '{') throw InputError("it is damaged, or in another format");
  if (size > kMaxHeaderBytes)
    throw InputError(
        fmt::format("its header claims {} bytes, and the limit is {}", size, kMaxHeaderBytes));
  if (size > file.size()) throw InputError("it is cut off inside its header");

  SafetensorsHeader header;
  HeaderReader reader(header, file.substr(size));
  const std::string_view json = file.substr(0, size);
  // The parser would take a NUL for the end.
  if (json.find('\0') != std::string::npos || !nlohmann::json::sax_parse(json, &reader))
    throw InputError("its header is damaged");
  check_tensors_fill(header, file.substr(size));
  return header;
}

}  // namespace

std::optional<std::string_view> safetensors_name_of(c10::ScalarType dtype) {
  const auto* found = std::ranges::find(kDtypes, dtype, &DtypeName::second);
  return found != std::end(kDtypes) ? std::optional(found->first) : std::nullopt;
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path)
    : path_(path), file_(std::make_shared<MappedFile>(path)) {
  try {
    header_ = parse_safetensors_header(file_->bytes());
  } catch (const InputError& cause) {
    throw InputError(
        fmt::format("{}: cannot be read as safetensors: {}. Copy it again, or write it anew.",
                    path.string(), cause.what()));
  }
}

State SafetensorsFile::metadata() const {
  State state;
  for (const auto& [key, text] : header_.metadata) state.set_text(key, text);
  return state;
}

State SafetensorsFile::read(const Filter& wanted, const Filter& borrowed) const {
  State state = metadata();
  for (const auto& [name, entry] : header_.tensors) {
    if (wanted && !wanted(name)) continue;
    const std::string_view data = entry.data;
    const bool is_aligned =
        reinterpret_cast<uintptr_t>(data.data()) % c10::elementSize(entry.dtype) == 0;
    if (borrowed && borrowed(name) && is_aligned && !data.empty() && file_->allow_writing(data)) {
      const auto give_back = [file = file_, data](void* /*start*/) { file->drop_pages(data); };
      state.set_tensor(
          name, at::from_blob(const_cast<char*>(data.data()), entry.shape, give_back, entry.dtype));
      continue;
    }
    const at::Tensor tensor = at::empty(entry.shape, entry.dtype);
    auto* next = static_cast<char*>(tensor.data_ptr());
    file_->stream(entry.data,
                  [&](std::string_view piece) { next += piece.copy(next, piece.size()); });
    state.set_tensor(name, tensor);
  }
  return state;
}

}  // namespace fulmen::detail
