#pragma once

#include <fulmen/core/mapped_file.h>
#include <fulmen/core/state.h>

#include <optional>

namespace fulmen::detail {

/// Python's safetensors has the same limit.
constexpr size_t kMaxHeaderBytes = 100'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";

/// What a safetensors file says that it holds.
struct SafetensorsHeader {
  struct Entry {
    c10::ScalarType dtype;
    std::vector<int64_t> shape;
    std::string_view data;
  };

  std::map<std::string, Entry> tensors;
  std::map<std::string, std::string> metadata;
};

/// Such as "F32"; nothing for a type that the format lacks.
std::optional<std::string_view> safetensors_name_of(c10::ScalarType dtype);

/// An open safetensors file, of which only what is asked for takes up memory.
class SafetensorsFile {
 public:
  /// Throws InputError.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return path_; }
  const SafetensorsHeader& header() const { return header_; }
  const MappedFile& mapping() const { return *file_; }

  State metadata() const;
  using Filter = std::function<bool(const std::string&)>;
  /// The metadata, and each tensor whose name is `wanted`; by default, all. They are copies, but
  /// for those that are `borrowed`. Such a one takes memory only once it is read, and is for a
  /// caller that copies it soon: it shows a later change of the file.
  State read(const Filter& wanted = {}, const Filter& borrowed = {}) const;

 private:
  std::filesystem::path path_;
  std::shared_ptr<const MappedFile> file_;
  SafetensorsHeader header_;
};

}  // namespace fulmen::detail
