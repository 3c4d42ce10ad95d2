#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/archive_state.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cctype>
#include <sstream>

// A value's kind is the text `PATH:kind`, and the value itself `PATH`. The parts of a path are
// separated by dots; the items of a list or tuple go by their numbers.
namespace fulmen::detail {
namespace {

using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

constexpr std::string_view kKindSuffix = ":kind";
constexpr int64_t kMaxArchiveDepth = 32;

// A key is pasted into the archive's TorchScript source.
bool is_safe_key(const std::string& key) {
  return !key.empty() && std::ranges::all_of(key, [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '_' || letter == '/' || letter == '-';
  });
}

[[noreturn]] void refuse_to_archive(const std::string& path) {
  throw Error(
      fmt::format("the optimizer saves '{}' in a form that a checkpoint cannot hold. Derive it "
                  "from fulmen::Stateful too, and override state_dict and load_state_dict.",
                  path));
}

[[noreturn]] void refuse_archived(const std::string& path) {
  throw InputError(
      fmt::format("the optimizer's saved '{}' is malformed. Use another checkpoint.", path));
}

std::string kind_key(const std::string& path) { return path + std::string(kKindSuffix); }

void flatten_value(const c10::IValue& value, const std::string& path, State& state) {
  const auto set_kind = [&](const char* kind) { state.set_text(kind_key(path), kind); };
  const auto flatten_items = [&](c10::ArrayRef<c10::IValue> items) {
    for (size_t index = 0; index < items.size(); ++index)
      flatten_value(items[index], fmt::format("{}.{}", path, index), state);
  };
  if (value.isTensor()) {
    set_kind(value.toTensor().is_cuda() ? "gpu_tensor" : "tensor");
    if (value.toTensor().defined()) state.set_tensor(path, value.toTensor());
  } else if (value.isBool() || value.isInt()) {
    set_kind(value.isBool() ? "bool" : "int");
    state.set_integer(path, value.isBool() ? static_cast<int64_t>(value.toBool()) : value.toInt());
  } else if (value.isDouble()) {
    set_kind("float");
    state.set_number(path, value.toDouble());
  } else if (value.isString()) {
    set_kind("str");
    state.set_text(path, value.toStringRef());
  } else if (value.isNone()) {
    set_kind("none");
  } else if (value.isTuple()) {
    set_kind("tuple");
    flatten_items(value.toTupleRef().elements());
  } else if (value.isTensorList() || value.isIntList() || value.isDoubleList()) {
    set_kind(value.isTensorList() ? "tensors" : (value.isIntList() ? "ints" : "floats"));
    flatten_items(value.toListRef());
  } else {
    refuse_to_archive(path);
  }
}

void flatten_archive(InputArchive& archive, const std::string& prefix, State& state) {
  for (const std::string& key : archive.keys()) {
    if (!is_safe_key(key)) refuse_to_archive(prefix + key);
    if (InputArchive inner; archive.try_read(key, inner)) {
      state.set_text(kind_key(prefix + key), "archive");
      flatten_archive(inner, prefix + key + ".", state);
    } else if (c10::IValue value; archive.try_read(key, value)) {
      flatten_value(value, prefix + key, state);
    }
  }
}

template <class Item>
c10::List<Item> list_of(const std::vector<c10::IValue>& items) {
  c10::List<Item> list;
  for (const c10::IValue& item : items) list.push_back(item.to<Item>());
  return list;
}

c10::IValue rebuild_value(const State& state, const std::string& path, c10::Device device) {
  if (std::ranges::count(path, '.') > kMaxArchiveDepth) refuse_archived(path);
  const std::string& kind = state.text(kind_key(path));
  if (kind == "tensor") return state.contains(path) ? state.tensor(path) : at::Tensor();
  if (kind == "gpu_tensor") return state.tensor(path).to(device);
  if (kind == "bool") return state.integer(path) != 0;
  if (kind == "int") return state.integer(path);
  if (kind == "float") return state.number(path);
  if (kind == "str") return state.text(path);
  if (kind == "none") return {};

  std::vector<c10::IValue> items;
  const auto next = [&] { return fmt::format("{}.{}", path, items.size()); };
  while (state.contains(kind_key(next()))) items.push_back(rebuild_value(state, next(), device));
  if (kind == "tuple") return c10::ivalue::Tuple::create(std::move(items));
  if (kind == "tensors") return list_of<at::Tensor>(items);
  if (kind == "ints") return list_of<int64_t>(items);
  if (kind != "floats") refuse_archived(path);
  return list_of<double>(items);
}

void rebuild_archive(const State& state, int64_t depth, c10::Device device,
                     OutputArchive& archive) {
  for (const auto& [name, kind] : state.texts()) {
    if (!name.ends_with(kKindSuffix) || name.find('.') != std::string::npos) continue;
    const std::string key = name.substr(0, name.size() - kKindSuffix.size());
    if (!is_safe_key(key) || depth > kMaxArchiveDepth) refuse_archived(key);
    if (kind != "archive") {
      archive.write(key, rebuild_value(state, key, device));
      continue;
    }
    OutputArchive inner(archive.compilation_unit());
    rebuild_archive(state.part(key), depth + 1, device, inner);
    archive.write(key, inner);
  }
}

InputArchive read_back(OutputArchive& written) {
  std::stringstream stream;
  written.save_to(stream);
  InputArchive archive;
  archive.load_from(stream);
  return archive;
}

}  // namespace

State archived_state(const torch::optim::Optimizer& optimizer) {
  OutputArchive written;
  optimizer.save(written);
  InputArchive archive = read_back(written);
  State state;
  flatten_archive(archive, "", state);
  return state;
}

void load_archived_state(torch::optim::Optimizer& optimizer, const State& state) {
  OutputArchive written;
  c10::Device device = c10::kCPU;
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty()) device = group.params().front().device();
  }
  rebuild_archive(state, 0, device, written);
  InputArchive archive = read_back(written);
  optimizer.load(archive);
}

}  // namespace fulmen::detail
