#include <fmt/format.h>
#include <fulmen/core/file_backed.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/core/node.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>

#include <algorithm>
#include <zlib.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

// Of the content, not of the file's bytes, so that it outlasts a rewrite by another library.
class Checksum {
 public:
  explicit Checksum(const std::map<std::string, std::string>& texts) {
    for (const auto& [name, text] : texts) {
      if (name == kChecksumKey) continue;
      add_field(name);
      add_field(text);
    }
  }

  /// Its data is to follow, through `add`.
  void begin_tensor(const std::string& name, at::ScalarType type, at::IntArrayRef shape,
                    uint64_t bytes) {
    add_field(name);
    add_field(safetensors_name_of(type).value_or(""));
    add_field({reinterpret_cast<const char*>(shape.data()), shape.size() * sizeof(int64_t)});
    add_length(bytes);
  }
  void add(std::string_view bytes) {
    if (!bytes.empty())
      crc_ = crc32_z(crc_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
  }
  std::string text() const { return fmt::format("{:08x}", crc_); }

 private:
  void add_length(uint64_t length) { add({reinterpret_cast<const char*>(&length), sizeof length}); }
  void add_field(std::string_view field) {
    add_length(field.size());
    add(field);
  }

  uLong crc_ = 0;
};

// Whether the file is whole, taken as one of this version.
bool matches_checksum(const SafetensorsFile& file, const std::string& version) {
  std::map<std::string, std::string> texts = file.header().metadata;
  texts[kFormatVersionKey] = version;
  Checksum checksum(texts);
  for (const auto& [name, entry] : file.header().tensors) {
    checksum.begin_tensor(name, entry.dtype, entry.shape, entry.data.size());
    file.mapping().stream(entry.data, [&](std::string_view piece) { checksum.add(piece); });
  }
  return checksum.text() == texts[kChecksumKey];
}

void verify(const SafetensorsFile& file) {
  const std::string path = file.path().string();
  if (!is_checkpoint(file)) {
    throw InputError(fmt::format(
        "{}: is not a fulmen checkpoint. To start from the weights in it, pass it as weights_path.",
        path));
  }
  const auto& texts = file.header().metadata;
  const std::string version = texts.contains(kFormatVersionKey) ? texts.at(kFormatVersionKey) : "";
  // First, since a newer format may have another checksum.
  if (Node::scalar(version).as_number().value_or(0) > kFormatVersion) {
    const std::string problem =
        fmt::format("{}: has format version {}, and this fulmen reads up to {}.", path, version,
                    kFormatVersion);
    for (int64_t known = 1; known <= kFormatVersion; ++known) {
      if (!matches_checksum(file, std::to_string(known))) continue;
      throw InputError(problem +
                       " Its checksum shows that the number was altered, so it is damaged rather "
                       "than newer. Use another checkpoint.");
    }
    throw NewerFormat(problem + " Upgrade fulmen.");
  }
  if (matches_checksum(file, version)) return;
  throw InputError(
      fmt::format("{}: is damaged: its content does not match its checksum. Use another "
                  "checkpoint, or copy this one again.",
                  path));
}

bool is_among(Contents contents, std::string_view name) {
  if (name.starts_with(kEncodedPrefix)) name.remove_prefix(kEncodedPrefix.size());
  constexpr std::string_view kOnlyForResuming[] = {"optimizer.", "precision.window.", "rank.",
                                                   "replay.",    "resume.",           "trained."};
  if (contents == Contents::for_evaluation) {
    return std::ranges::none_of(kOnlyForResuming,
                                [&](std::string_view start) { return name.starts_with(start); });
  }
  if (contents == Contents::data) return name.starts_with("data.") || name == "progress.samples";
  // The step is for messages, and the data's state goes along with exported weights.
  const bool goes_with_weights =
      name.starts_with("model.") || name == "progress.global_step" || name.starts_with("data.");
  return contents == Contents::all || (contents == Contents::weights && goes_with_weights);
}

// The weights and the optimizers' state, which a run copies to where they belong.
bool is_copied_at_once(const std::string& name) {
  return name.starts_with("model.") || name.starts_with("trained.") ||
         (name.starts_with("optimizer.") && name.find(".state.") == name.find('.', 10));
}

State respelled(const State& state, std::string (*respell)(std::string_view)) {
  State result;
  for (const auto& [name, text] : state.texts()) result.set_text(respell(name), respell(text));
  for (const auto& [name, tensor] : state.tensors())
    result.set_tensor(respell(name), as_stored(tensor));
  return result;
}

State without_framing(State stored) {
  stored.erase(kFormatVersionKey);
  stored.erase(kChecksumKey);
  return decoded(respelled(stored, restore_stray_bytes));
}

}  // namespace

std::string write_checkpoint(const fs::path& path, const State& state) {
  State stored = respelled(encoded(state), escape_stray_bytes);
  stored.set_text(kFormatVersionKey, std::to_string(kFormatVersion));
  Checksum checksum(stored.texts());
  for (const auto& [name, tensor] : stored.tensors()) {
    checksum.begin_tensor(name, tensor.scalar_type(), tensor.sizes(), tensor.nbytes());
    checksum.add(bytes_of(tensor));
    drop_spilled_pages(bytes_of(tensor));
  }
  stored.set_text(kChecksumKey, checksum.text());
  write_safetensors(path, stored);
  return checksum.text();
}

std::string checksum_of(const at::Tensor& tensor) {
  const at::Tensor stored = as_stored(tensor);
  Checksum checksum({});
  checksum.begin_tensor("", stored.scalar_type(), stored.sizes(), stored.nbytes());
  checksum.add(bytes_of(stored));
  drop_spilled_pages(bytes_of(stored));
  return checksum.text();
}

bool is_checkpoint(const SafetensorsFile& file) {
  const auto& texts = file.header().metadata;
  return texts.contains(kFormatVersionKey) || texts.contains(kChecksumKey);
}

State read_checkpoint(const SafetensorsFile& file, Contents contents, bool borrows) {
  verify(file);
  State stored =
      file.read([&](const std::string& name) { return is_among(contents, name); },
                [&](const std::string& name) { return borrows && is_copied_at_once(name); });
  for (const auto& [name, text] : file.header().metadata) {
    if (name.starts_with(kEncodedPrefix) && !is_among(contents, name)) stored.erase(name);
  }
  try {
    return without_framing(std::move(stored));
  } catch (const InputError& cause) {
    throw InputError(fmt::format("{}: is damaged: {}. Use another checkpoint.",
                                 file.path().string(), cause.what()));
  }
}

State map_checkpoint(const SafetensorsFile& file) {
  return without_framing(
      file.read({}, /*borrowed=*/[](const std::string& /*name*/) { return true; }));
}

}  // namespace fulmen::detail
