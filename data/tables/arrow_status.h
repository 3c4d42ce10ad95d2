#pragma once

// For source files only: Arrow's headers are not asked of users.
#include <fulmen/core/error.h>

#include <arrow/result.h>
#include <filesystem>

namespace fulmen::detail {

inline void check_arrow(const arrow::Status& status, const std::filesystem::path& path) {
  if (status.IsOutOfMemory()) throw std::bad_alloc();
  if (!status.ok()) throw InputError(path.string() + ": " + status.message());
}

template <class T>
T value_of_arrow(arrow::Result<T> result, const std::filesystem::path& path) {
  check_arrow(result.status(), path);
  return std::move(result).ValueUnsafe();
}

}  // namespace fulmen::detail
