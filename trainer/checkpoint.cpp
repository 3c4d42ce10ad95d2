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

}  // namespace fulmen::detail
