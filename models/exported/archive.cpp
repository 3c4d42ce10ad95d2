#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/models/exported/archive.h>

#include <caffe2/serialize/inline_container.h>

namespace fulmen::detail {
namespace {

constexpr int64_t kSchemaMajor = 8;
constexpr int64_t kSchemaMinor = 20;

std::string_view zip_bytes(std::string_view file) {
  if (file.starts_with(kZipMagic)) return file;
  throw InputError("it is not an archive of torch.export. Make one with torch.export.save.");
}

std::vector<int64_t> integers_in(const Json& list) {
  std::vector<int64_t> numbers;
  for (const Json& item : list) numbers.push_back(item.at("as_int").get<int64_t>());
  return numbers;
}

}  // namespace

at::ScalarType scalar_type_in(const Json& number) {
  static const std::map<int64_t, at::ScalarType> kTypes = {
      {1, at::kByte},          {2, at::kChar},           {3, at::kShort},
      {4, at::kInt},           {5, at::kLong},           {6, at::kHalf},
      {7, at::kFloat},         {8, at::kDouble},         {9, at::kComplexHalf},
      {10, at::kComplexFloat}, {11, at::kComplexDouble}, {12, at::kBool},
      {13, at::kBFloat16},     {28, at::kUInt16},        {29, at::kFloat8_e4m3fn},
      {30, at::kFloat8_e5m2},  {34, at::kUInt32},        {35, at::kUInt64}};
  if (const auto found = kTypes.find(number.get<int64_t>()); found != kTypes.end())
    return found->second;
  throw InputError(fmt::format(
      "it uses a dtype that fulmen does not know (number {}). Export the model in float32.",
      number.get<int64_t>()));
}

Archive::Archive(std::string_view file, const MappedFile* mapping)
    : zip_(zip_bytes(file), mapping) {
  if (zip_.contains("archive_format")) return;
  if (zip_.contains("constants.pkl"))
    throw InputError("it is TorchScript. Export the Python model with torch.export instead.");
  throw InputError(
      zip_.contains("data.pkl")
          ? "it is a file of torch.save, which holds no graph. Export the model with torch.export."
          : "it is not an archive of torch.export. Make one with PyTorch 2.9 or later.");
}

Json Archive::json(const std::string& record) { return Json::parse(bytes_of(zip_.record(record))); }

Json Archive::program(const std::string& name) {
  const std::string record = "models/" + name + ".json";
  if (!zip_.contains(record)) {
    throw InputError(fmt::format(
        "it has no graph named '{:.50}'. Save it with torch.export.save, without compiling it.",
        name));
  }
  Json program = json(record);
  const auto major = program.at("schema_version").at("major").get<int64_t>();
  const auto minor = program.at("schema_version").at("minor").get<int64_t>();
  const std::string versions = fmt::format("has schema version {}.{}, and this fulmen knows {}.{}",
                                           major, minor, kSchemaMajor, kSchemaMinor);
  if (major != kSchemaMajor) {
    throw InputError(fmt::format("it {}. {}port it with PyTorch 2.9 to 2.14.", versions,
                                 major > kSchemaMajor ? "Update fulmen, or ex" : "Ex"));
  }
  // PyTorch raises the minor version for additions, which are refused where a graph uses them.
  if (minor > kSchemaMinor) warn(fmt::format("the graph {}. Check its loss in Python.", versions));
  return program;
}

State Archive::tensors(const std::string& folder, const std::string& config) {
  if (!zip_.contains(folder + config))
    throw InputError("its tensors are pickled, or missing. Export it with PyTorch 2.9 or later.");
  State state;
  const Json listed = json(folder + config);
  for (const auto& [name, entry] : listed.at("config").items()) {
    if (entry.at("use_pickle").get<bool>()) {
      throw InputError(fmt::format(
          "'{:.100}' is a pickled Python object, which fulmen does not load. Export a model with "
          "plain tensors: not quantized, and not sharded.",
          name));
    }
    const Json& meta = entry.at("tensor_meta");
    const std::string record = folder + entry.at("path_name").get<std::string>();
    const at::ScalarType type = scalar_type_in(meta.at("dtype"));
    const std::vector<int64_t> sizes = integers_in(meta.at("sizes"));
    const std::vector<int64_t> strides = integers_in(meta.at("strides"));
    const auto offset = meta.at("storage_offset").at("as_int").get<int64_t>();
    if (zip_.record(record).numel() == 0 && std::ranges::count(sizes, 0) == 0) {
      throw InputError(
          fmt::format("it holds no values for '{:.100}'. Export a model whose weights are not on "
                      "the meta device.",
                      name));
    }
    at::Tensor& tensor = tensors_[Json{record, type, sizes, strides, offset}.dump()];
    if (!tensor.defined()) {
      tensor = tensor_in(zip_.record(record), type, sizes, strides, offset).tensor_data();
      tensor.set_requires_grad(entry.at("is_param").get<bool>() &&
                               meta.at("requires_grad").get<bool>());
    }
    state.set_tensor(name, tensor);
  }
  return state;
}

State Archive::weights(const std::string& program) {
  return tensors("data/weights/", program + "_weights_config.json");
}

State Archive::constants(const std::string& program) {
  return tensors("data/constants/", program + "_constants_config.json");
}

std::map<std::string, std::string> Archive::files_in(const std::string& folder) {
  std::map<std::string, std::string> files;
  for (const std::filesystem::path name : zip_.names()) {
    if (name.parent_path() == folder) files[name.filename()] = bytes_of(zip_.record(name));
  }
  return files;
}

std::string Archive::bytes() {
  std::string file;
  caffe2::serialize::PyTorchStreamWriter writer([&](const void* part, size_t size) {
    file.append(static_cast<const char*>(part), size);
    return size;
  });
  writer.setMinVersion(6);
  for (const std::string& name : zip_.names()) {
    // The writer adds these itself.
    if (name.starts_with(".data/") || name == "version" || name == "byteorder") continue;
    const std::string_view record = bytes_of(zip_.record(name));
    writer.writeRecord(name, record.data(), record.size());
  }
  writer.writeEndOfFile();
  return file;
}

void with_archive(const std::filesystem::path& path, const std::function<void(Archive&)>& use,
                  bool borrows) {
  const auto file = std::make_shared<const MappedFile>(path);
  std::string problem;
  const auto damaged = [](std::string_view cause) {
    return fmt::format("it is damaged ({:.150}).", cause.substr(0, cause.find('\n')));
  };
  try {
    Archive archive(file->bytes(), file.get());
    if (borrows) archive.borrow_from(file);
    use(archive);
    return;
  } catch (const InputError& error) {
    problem = error.what();
  } catch (const c10::Error& error) {
    problem = damaged(message_of(error));
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    problem = damaged(message.substr(message.find("] ") + 2));
  }
  // Only a cause that is no whole sentence lacks its own advice.
  if (problem.ends_with(").")) problem.pop_back();
  if (!problem.ends_with('.')) problem += ". Copy it again, or export the model again.";
  throw InputError(printable(fmt::format("{}: {}", path.string(), problem)));
}

void write_archive_with_weights(const std::filesystem::path& source, const State& weights,
                                const std::filesystem::path& output) {
  std::string file;
  with_archive(source, [&](Archive& archive) {
    const State own = archive.weights("model");
    for (const auto& [name, tensor] : own.tensors()) {
      if (!weights.contains(name) || weights.tensor(name).sizes() != tensor.sizes()) {
        throw InputError(fmt::format(
            "the checkpoint has no weight that fits its '{}'. Use the archive that was trained.",
            name));
      }
      copy_into(tensor, weights.tensor(name));
    }
    file = archive.bytes();
  });
  write_file_atomically(output, {file});
}

}  // namespace fulmen::detail
