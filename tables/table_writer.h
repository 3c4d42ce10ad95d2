#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <variant>
#include <vector>

namespace fulmen::detail {

struct OutputColumn {
  std::string name;
  std::variant<std::vector<std::string>, std::vector<int64_t>, std::vector<float>,
               std::vector<double>>
      cells;
};

/// Writes a table some rows at a time. The file is made with the first of them.
class TableWriter {
 public:
  /// CSV, or Parquet if the name ends so.
  static std::unique_ptr<TableWriter> for_path(const std::filesystem::path& path);
  virtual ~TableWriter() = default;

  /// Each call has the same columns.
  virtual void write(const std::vector<OutputColumn>& columns) = 0;
  virtual void close() {}
};

std::unique_ptr<TableWriter> parquet_writer(const std::filesystem::path& path);

}  // namespace fulmen::detail
