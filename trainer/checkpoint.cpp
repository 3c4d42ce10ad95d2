#include <fmt/format.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/node.h>
#include <fulmen/core/safetensors.h>
#include <fulmen/core/safetensors_header.h>
#include <fulmen/trainer/checkpoint.h>

#include <zlib.h>

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kAbsentSuffix = "_without";

// Of the content, not of the file's bytes, so that it outlasts a rewrite by another library.
std::string checksum_of(const State& stored) {
  uLong crc = 0;
  const auto add = [&crc](std::string_view field) {
    const uint64_t size = field.size();
    crc = crc32_z(crc, reinterpret_cast<const Bytef*>(&size), sizeof size);
    if (size > 0) crc = crc32_z(crc, reinterpret_cast<const Bytef*>(field.data()), size);
  };
  for (const auto& [name, text] : stored.texts()) {
    if (name == kChecksumKey) continue;
    add(name);
    add(text);
  }
  for (const auto& [name, tensor] : stored.tensors()) {
    add(name);
    add(safetensors_name_of(tensor.scalar_type()).value_or(""));
    add({reinterpret_cast<const char*>(tensor.sizes().data()), tensor.dim() * sizeof(int64_t)});
    add(bytes_of(tensor));
  }
  return fmt::format("{:08x}", crc);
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
  return respelled(stored, restore_stray_bytes);
}

bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         bytes_of(as_stored(a)) == bytes_of(as_stored(b));
}

}  // namespace

std::string write_checkpoint(const fs::path& path, const State& state) {
  State stored = respelled(state, escape_stray_bytes);
  stored.set_text(kFormatVersionKey, std::to_string(kFormatVersion));
  stored.set_text(kChecksumKey, checksum_of(stored));
  write_safetensors(path, stored);
  return stored.text(kChecksumKey);
}

bool is_checkpoint(const State& file) {
  return file.texts().contains(kFormatVersionKey) || file.texts().contains(kChecksumKey);
}

State verified_checkpoint(State file, const fs::path& path) {
  if (!is_checkpoint(file)) {
    throw InputError(fmt::format(
        "{}: is not a fulmen checkpoint. To start from the weights in it, pass it as weights_path.",
        path.string()));
  }
  const auto text = [&](const char* key) {
    return file.texts().contains(key) ? file.text(key) : "";
  };
  // First, since a newer format may have another checksum.
  if (const std::string version = text(kFormatVersionKey);
      Node::scalar(version).as_number().value_or(0) > kFormatVersion) {
    const std::string problem =
        fmt::format("{}: has format version {}, and this fulmen reads up to {}.", path.string(),
                    version, kFormatVersion);
    file.set_text(kFormatVersionKey, std::to_string(kFormatVersion));
    if (text(kChecksumKey) != checksum_of(file)) throw NewerFormat(problem + " Upgrade fulmen.");
    throw InputError(problem +
                     " Its checksum shows that the number was altered, so it is damaged rather "
                     "than newer. Use another checkpoint.");
  }
  if (text(kChecksumKey) != checksum_of(file)) {
    throw InputError(
        fmt::format("{}: is damaged: its content does not match its checksum. Use another "
                    "checkpoint, or copy this one again.",
                    path.string()));
  }
  return without_framing(std::move(file));
}

State read_checkpoint(const fs::path& path) {
  return verified_checkpoint(read_safetensors(path), path);
}

State map_checkpoint(const fs::path& path) { return without_framing(map_safetensors(path)); }

State difference(const State& base, const State& other, const std::string& name,
                 const std::function<bool(const std::string&)>& stays) {
  const auto counts = [&](const std::string& key) { return !stays || !stays(key); };
  State values;
  for (const auto& [key, text] : other.texts()) {
    if (counts(key) && (!base.texts().contains(key) || base.text(key) != text))
      values.set_text(key, text);
  }
  for (const auto& [key, tensor] : other.tensors()) {
    if (counts(key) && (!base.tensors().contains(key) || !same_bits(base.tensor(key), tensor)))
      values.set_tensor(key, tensor);
  }
  State absent;
  const auto note_absent = [&](const auto& entries) {
    for (const auto& [key, value] : entries) {
      if (counts(key) && !other.contains(key)) absent.set_text(key, "");
    }
  };
  note_absent(base.texts());
  note_absent(base.tensors());
  State entries;
  entries.set_part(name, values);
  entries.set_part(name + kAbsentSuffix, absent);
  return entries;
}

State with_difference(State checkpoint, const std::string& name) {
  const State absent = checkpoint.part(name + kAbsentSuffix);
  for (const auto& [key, blank] : absent.texts()) checkpoint.erase(key);
  checkpoint.merge(checkpoint.part(name));
  return checkpoint;
}

}  // namespace fulmen::detail
