#pragma once

#include <fulmen/core/temporary_file.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace fulmen::detail {

struct OutputColumn {
  using Texts = std::vector<std::optional<std::string>>;

  std::string name;
  std::variant<Texts, std::vector<int64_t>, std::vector<float>, std::vector<double>> cells;
};

/// Writes a table some rows at a time. The file gets its name only when it is closed, so a full
/// disk or a kill leaves none.
class TableWriter {
 public:
  /// CSV, or Parquet if the name ends so.
  static std::unique_ptr<TableWriter> for_path(const std::filesystem::path& path);
  virtual ~TableWriter() = default;

  /// Each call has the same columns. After it has thrown, the writer is of no more use.
  virtual void write(const std::vector<OutputColumn>& columns) = 0;
  /// Returns the file's name, which is another if that one has been taken meanwhile.
  std::filesystem::path close();

 protected:
  explicit TableWriter(std::filesystem::path path);
  virtual void finish() {}
  const TemporaryFile& draft() const { return draft_; }
  [[noreturn]] void fail(const std::string& cause) const;

 private:
  std::filesystem::path path_;
  TemporaryFile draft_;
};

std::unique_ptr<TableWriter> parquet_writer(const std::filesystem::path& path);

}  // namespace fulmen::detail
