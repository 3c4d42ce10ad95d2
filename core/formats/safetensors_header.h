#pragma once

#include <c10/core/ScalarType.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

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

  /// Checks that the entries fill the file exactly. Throws InputError with the bare cause.
  explicit SafetensorsHeader(std::string_view file);

  std::map<std::string, Entry> tensors;
  std::map<std::string, std::string> metadata;
};

/// Such as "F32"; nothing for a type that the format lacks.
std::optional<std::string_view> safetensors_name_of(c10::ScalarType dtype);

}  // namespace fulmen::detail
