#pragma once

#include <fulmen/core/formats/safetensors_header.h>
#include <fulmen/core/mapped_file.h>
#include <fulmen/core/state.h>

namespace fulmen::detail {

/// An open safetensors file, of which only what is asked for takes up memory.
class SafetensorsFile {
 public:
  /// Throws InputError.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const SafetensorsHeader& header() const { return header_; }
  const MappedFile& mapping() const { return file_; }

  State metadata() const;
  /// The metadata, and a copy of each tensor whose name is `wanted`; by default, of all.
  State read(const std::function<bool(const std::string&)>& wanted = {}) const;

 private:
  std::filesystem::path path_;
  MappedFile file_;
  SafetensorsHeader header_;
};

}  // namespace fulmen::detail
