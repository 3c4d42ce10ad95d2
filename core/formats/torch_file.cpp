#include <ATen/ops/empty.h>
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/pickle.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/formats/torch_file.h>
#include <fulmen/core/formats/zip_reader.h>
#include <fulmen/core/mapped_file.h>

#include <algorithm>
#include <cstring>

namespace fulmen::detail {
namespace {

using PickledKind = PickledValue::Kind;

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
  // A seventh argument marks a view that is to be read negated or conjugated.
  if (const PickledValue* marks = argument(call, 6); marks != nullptr && !marks->items.empty())
    throw InputError("it holds a conjugated or negated view; save clone() of it");
  return tensor_in(read_storage(id.key), id.dtype, counts_in(argument(call, 2)),
                   counts_in(argument(call, 3)), count_in(argument(call, 1)));
}

using PickledTensors = std::map<std::string, const PickledValue*>;

// Far above real use. A pickle may hold one value many times over, or inside itself.
constexpr size_t kMaxNameBytes = 4096;
constexpr size_t kMaxEntries = 1'000'000;

// Calls `visit(key, value)` for each entry of a dict whose key is text.
void for_each_entry(const PickledValue& dict, const auto& visit) {
  for (size_t index = 0; index + 1 < dict.items.size(); index += 2) {
    if (dict.items[index]->kind == PickledKind::text)
      visit(std::string(dict.items[index]->text.substr(0, kMaxNameBytes)), *dict.items[index + 1]);
  }
}

// The call that makes this tensor or parameter; null for anything else.
const PickledValue* tensor_call(const PickledValue* value) {
  if (callee_of(*value).starts_with("torch._utils._rebuild_parameter"))
    value = &of_kind(argument(*value, 0), PickledKind::call);
  const std::string callee = callee_of(*value);
  return callee == "torch._utils._rebuild_tensor_v2" || callee == "torch._utils._rebuild_tensor"
             ? value
             : nullptr;
}

bool is_cpp_module(const PickledValue& value) {
  return callee_of(value).starts_with("__torch__") && value.attributes != nullptr;
}

// Finds the tensors that are a model's among whatever else a file holds.
class TensorSearch {
 public:
  PickledTensors run(const PickledValue& root, const std::string& prefix) {
    if (is_cpp_module(root)) {
      add_module(root, "");
      return found_;
    }
    if (!is_dict(root)) {
      throw InputError(root.kind == PickledKind::call
                           ? fmt::format("it holds a call of {}, not a state dict", callee_of(root))
                           : "it holds no state dict");
    }
    find_state_dicts(root, "", /*depth=*/1);
    for (const auto& [key, dict] : state_dicts_) {
      if ((prefix + ".").starts_with(key)) add_state_dict(*dict, key);
    }
    // "model." may just as well be the start of the names inside the usual dict.
    if (const PickledValue* usual = usual_dict(root)) {
      add_state_dict(*usual, "");
    } else if (state_dicts_.size() <= 1) {
      add_state_dict(state_dicts_.empty() ? root : *state_dicts_.begin()->second, "");
    } else {
      for (const auto& [key, dict] : state_dicts_) add_state_dict(*dict, key);
    }
    return found_;
  }

 private:
  static const PickledValue* usual_dict(const PickledValue& root, int depth = 1) {
    const PickledValue* usual = nullptr;
    for (const std::string_view wanted : kWrapperKeys) {
      for_each_entry(root, [&](const std::string& key, const PickledValue& value) {
        if (usual != nullptr || key != wanted || !is_dict(value)) return;
        // As in {"model": {"state_dict": ...}}.
        const PickledValue* inner = depth < 2 ? usual_dict(value, depth + 1) : nullptr;
        usual = inner != nullptr ? inner : &value;
      });
    }
    return usual;
  }

  void count_entry(const std::string& name) {
    if (++entries_ > kMaxEntries || name.size() > kMaxNameBytes)
      throw InputError("it has too many entries, or nests too deeply");
  }

  void find_state_dicts(const PickledValue& dict, const std::string& start, int depth) {
    for_each_entry(dict, [&](const std::string& key, const PickledValue& value) {
      count_entry(key);
      if (!is_dict(value) || value.items.empty()) return;
      size_t tensors = 0;
      for_each_entry(value, [&](const std::string& name, const PickledValue& inner) {
        count_entry(name);
        tensors += tensor_call(&inner) != nullptr ? 1 : 0;
      });
      if (2 * tensors == value.items.size()) {
        state_dicts_[start + key + "."] = &value;
      } else if (depth < 3) {
        find_state_dicts(value, start + key + ".", depth + 1);
      }
    });
  }

  void add_state_dict(const PickledValue& dict, const std::string& start) {
    size_t named = 0;
    for_each_entry(dict, [&](const std::string& key, const PickledValue& value) {
      ++named;
      // A Python module's `get_extra_state`, which has no counterpart here.
      if (key.ends_with("_extra_state")) return;
      const PickledValue* call = found_[start + key] = tensor_call(&value);
      if (call != nullptr) return;
      const std::string callee = callee_of(value);
      throw InputError(fmt::format("'{}' is {}not a plain tensor", key,
                                   callee.empty() ? "" : "a call of " + callee + ", "));
    });
    if (2 * named + 1 < dict.items.size()) throw InputError("a key in its dict is not a name");
  }

  // LibTorch writes a module as a TorchScript object, whose attributes are tensors and modules.
  void add_module(const PickledValue& module, const std::string& start) {
    for_each_entry(*module.attributes, [&](const std::string& key, const PickledValue& value) {
      count_entry(start + key);
      if (is_cpp_module(value)) add_module(value, start + key + ".");
      if (const PickledValue* call = tensor_call(&value)) found_[start + key] = call;
    });
  }

  std::map<std::string, const PickledValue*> state_dicts_;
  PickledTensors found_;
  size_t entries_ = 0;
};

State rebuild_tensors(const Pickle& pickle, const std::string& prefix,
                      const StorageReader& read_storage) {
  State state;
  for (const auto& [name, call] : TensorSearch().run(pickle.root(), prefix))
    state.set_tensor(name, rebuild_tensor(*call, read_storage));
  return state;
}

State read_zip(std::string_view file, const std::string& prefix) {
  ZipReader zip(file);
  std::string_view pickled = bytes_of(zip.record("data.pkl"));
  return rebuild_tensors(Pickle(pickled), prefix,
                         [&](const std::string& key) { return zip.record("data/" + key); });
}

// Five pickles, of which the last lists the storages that follow, each after its length.
State read_legacy(std::string_view file, const std::string& prefix) {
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
  return rebuild_tensors(content, prefix, [&](const std::string& key) {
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

State read_torch_file(const std::filesystem::path& path, const std::string& prefix) {
  const MappedFile file(path);
  std::string cause;
  try {
    return file.bytes().starts_with(kZipMagic) ? read_zip(file.bytes(), prefix)
                                               : read_legacy(file.bytes(), prefix);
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
