#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/mapped_file.h>
#include <fulmen/core/pickle.h>
#include <fulmen/core/safetensors.h>
#include <fulmen/core/torch_file.h>

#include <algorithm>
#include <caffe2/serialize/inline_container.h>
#include <cstring>

namespace fulmen::detail {
namespace {

using PickledKind = PickledValue::Kind;

constexpr std::string_view kZipMagic = "PK\x03\x04";
// The number that the format before PyTorch 1.6 starts with, as a pickle holds it.
constexpr std::string_view kLegacyMagic = "\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
constexpr std::string_view kWrapperKeys[] = {"state_dict", "model_state_dict", "model"};

[[noreturn]] void refuse_tensor() { throw InputError("a tensor in it is damaged"); }

const PickledValue& of_kind(const PickledValue* value, PickledKind kind) {
  if (value == nullptr || value->kind != kind) refuse_tensor();
  return *value;
}

const PickledValue* argument(const PickledValue& call, size_t index) {
  const auto& items = of_kind(call.arguments, PickledKind::sequence).items;
  return index < items.size() ? items[index] : nullptr;
}

int64_t count_in(const PickledValue* value) {
  if (of_kind(value, PickledKind::integer).integer < 0) refuse_tensor();
  return value->integer;
}

std::vector<int64_t> counts_in(const PickledValue* value) {
  if (of_kind(value, PickledKind::sequence).items.size() > 64) refuse_tensor();
  std::vector<int64_t> counts;
  counts.reserve(value->items.size());
  for (const PickledValue* item : value->items) counts.push_back(count_in(item));
  return counts;
}

std::string callee_of(const PickledValue& value) {
  if (value.kind != PickledKind::call) return "";
  return fmt::format("{:.100}.{:.100}", value.callee->module, value.callee->text);
}

bool is_dict(const PickledValue& value) {
  return value.kind == PickledKind::dict || callee_of(value) == "collections.OrderedDict";
}

// A block of numbers that tensors are views of.
struct StorageId {
  explicit StorageId(const PickledValue& reference)
      : key(of_kind(argument(reference, 2), PickledKind::text).text) {
    static const std::map<std::string_view, at::ScalarType> kTypes = {
        {"DoubleStorage", at::kDouble},
        {"FloatStorage", at::kFloat},
        {"HalfStorage", at::kHalf},
        {"BFloat16Storage", at::kBFloat16},
        {"LongStorage", at::kLong},
        {"IntStorage", at::kInt},
        {"ShortStorage", at::kShort},
        {"CharStorage", at::kChar},
        {"ByteStorage", at::kByte},
        {"BoolStorage", at::kBool},
        {"ComplexFloatStorage", at::kComplexFloat},
        {"ComplexDoubleStorage", at::kComplexDouble}};
    const std::string_view name = of_kind(argument(reference, 1), PickledKind::global).text;
    if (!kTypes.contains(name))
      throw InputError(fmt::format("it holds the unsupported type {:.100}", name));
    dtype = kTypes.at(name);
  }

  std::string key;
  at::ScalarType dtype;
};

// The bytes of the storage with this key.
using StorageReader = std::function<at::Tensor(const std::string& key)>;

at::Tensor rebuild_tensor(const PickledValue& call, const StorageReader& read_storage) {
  const StorageId id(of_kind(argument(call, 0), PickledKind::reference));
  const at::Tensor bytes = read_storage(id.key);
  const int64_t size = bytes.numel() / static_cast<int64_t>(c10::elementSize(id.dtype));
  const int64_t offset = count_in(argument(call, 1));
  const std::vector<int64_t> shape = counts_in(argument(call, 2));
  const std::vector<int64_t> strides = counts_in(argument(call, 3));
  if (shape.size() != strides.size()) refuse_tensor();
  if (std::ranges::count(shape, 0) > 0) return at::empty(shape, id.dtype);
  int64_t last = offset;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(shape[dim] - 1, strides[dim], &reach) ||
        __builtin_add_overflow(last, reach, &last))
      refuse_tensor();
  }
  if (last >= size) refuse_tensor();
  // A seventh argument marks a view that is to be read negated or conjugated.
  if (const PickledValue* marks = argument(call, 6); marks != nullptr && !marks->items.empty())
    throw InputError("it holds a conjugated or negated view; save clone() of it");
  return bytes.view(id.dtype).as_strided(shape, strides, offset);
}

const PickledValue& state_dict_in(const Pickle& pickle) {
  const PickledValue& root = pickle.root();
  if (!is_dict(root)) {
    throw InputError(root.kind == PickledKind::call
                         ? fmt::format("it holds a call of {}, not a state dict", callee_of(root))
                         : "it holds no state dict");
  }
  for (const std::string_view key : kWrapperKeys) {
    for (size_t index = 0; index + 1 < root.items.size(); index += 2) {
      if (root.items[index]->text == key && is_dict(*root.items[index + 1]))
        return *root.items[index + 1];
    }
  }
  return root;
}

State rebuild_tensors(const Pickle& pickle, const StorageReader& read_storage) {
  const auto& items = state_dict_in(pickle).items;
  State state;
  for (size_t index = 0; index + 1 < items.size(); index += 2) {
    if (items[index]->kind != PickledKind::text || items[index]->text.size() > 4096)
      throw InputError("a key in its dict is not a name");
    const std::string name(items[index]->text);
    const PickledValue* value = items[index + 1];
    if (callee_of(*value).starts_with("torch._utils._rebuild_parameter"))
      value = &of_kind(argument(*value, 0), PickledKind::call);
    const std::string callee = callee_of(*value);
    if (callee != "torch._utils._rebuild_tensor_v2" && callee != "torch._utils._rebuild_tensor") {
      throw InputError(fmt::format("'{}' is {}not a plain tensor", name,
                                   callee.empty() ? "" : "a call of " + callee + ", "));
    }
    state.set_tensor(name, rebuild_tensor(*value, read_storage));
  }
  return state;
}

class BytesAdapter final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit BytesAdapter(std::string_view bytes) : bytes_(bytes) {}
  size_t size() const override { return bytes_.size(); }
  size_t read(uint64_t position, void* target, size_t count, const char* /*what*/) const override {
    return position < size() ? bytes_.copy(static_cast<char*>(target), count, position) : 0;
  }

 private:
  std::string_view bytes_;
};

State read_zip(std::string_view file) {
  caffe2::serialize::PyTorchStreamReader zip(std::make_shared<BytesAdapter>(file));
  std::map<std::string, at::Tensor> records;
  size_t unread = file.size();
  const auto record = [&](const std::string& name) {
    if (records.contains(name)) return records.at(name);
    const size_t size = zip.getRecordSize(name);
    // torch.save does not compress, so this also keeps a small file from claiming much memory.
    if (size > unread) throw InputError("it is damaged, or was compressed after torch.save");
    unread -= size;
    const at::Tensor bytes = at::empty({static_cast<int64_t>(size)}, at::kByte);
    if (size > 0) zip.getRecord(name, bytes.data_ptr(), size);
    return records[name] = bytes;
  };
  if (zip.hasRecord("byteorder") && bytes_of(record("byteorder")) != "little")
    throw InputError("it was saved on a big-endian machine");
  std::string_view pickled = bytes_of(record("data.pkl"));
  return rebuild_tensors(Pickle(pickled),
                         [&](const std::string& key) { return record("data/" + key); });
}

// Five pickles, of which the last lists the storages that follow, each after its length.
State read_legacy(std::string_view file) {
  for (int preamble = 0; preamble < 3; ++preamble) [[maybe_unused]]
    const Pickle skipped(file);
  const Pickle content(file);
  const Pickle keys(file);
  std::map<std::string, size_t> element_sizes;
  for (const PickledValue& value : content.values()) {
    if (value.kind != PickledKind::reference) continue;
    const PickledValue* kind = argument(value, 0);
    if (kind == nullptr || kind->text != "storage") continue;
    const StorageId id(value);
    element_sizes[id.key] = c10::elementSize(id.dtype);
  }

  std::map<std::string, at::Tensor> storages;
  for (const PickledValue* listed : keys.root().items) {
    const std::string key(listed->text);
    uint64_t size = 0;
    if (!element_sizes.contains(key)) refuse_tensor();
    if (file.size() < sizeof size) throw InputError("it is cut off");
    std::memcpy(&size, file.data(), sizeof size);
    file.remove_prefix(sizeof size);
    if (__builtin_mul_overflow(size, element_sizes.at(key), &size) || size > file.size())
      throw InputError("it is cut off");
    const at::Tensor& bytes = storages[key] = at::empty({static_cast<int64_t>(size)}, at::kByte);
    file.remove_prefix(file.copy(static_cast<char*>(bytes.data_ptr()), size));
  }
  return rebuild_tensors(content, [&](const std::string& key) {
    if (!storages.contains(key)) refuse_tensor();
    return storages.at(key);
  });
}

}  // namespace

bool is_torch_file(const std::filesystem::path& path) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(path, absent)) return false;
  const std::string start = read_file(path, 32);
  return start.starts_with(kZipMagic) ||
         (start.starts_with('\x80') && start.find(kLegacyMagic) != std::string::npos);
}

State read_torch_file(const std::filesystem::path& path) {
  const MappedFile file(path);
  std::string cause;
  try {
    return file.bytes().starts_with(kZipMagic) ? read_zip(file.bytes()) : read_legacy(file.bytes());
  } catch (const InputError& error) {
    cause = error.what();
  } catch (const c10::Error&) {
    cause = "it is cut off or damaged";
  }
  throw InputError(fmt::format(
      "{}: cannot be read as weights: {}. Write it with torch.save(model.state_dict(), FILE).",
      path.string(), cause));
}

}  // namespace fulmen::detail
