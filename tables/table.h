#pragma once

#include <fulmen/tables/cell_store.h>
#include <fulmen/tables/table_options.h>

#include <unordered_map>

namespace fulmen::detail {

enum class ColumnKind : uint8_t {
  skip,
  /// Numbers or categories, whichever the cells turn out to be.
  infer,
  number,
  /// Values that repeat. They are trimmed, and each is kept once.
  category,
  /// Kept as it stands.
  text,
};

struct Column {
  std::string name;
  ColumnKind kind = ColumnKind::skip;
  /// The cells of categories and of text hold indices into these.
  std::vector<std::string> values;
  /// An inferred column has more values than were kept, so its cells mean nothing.
  bool has_too_many = false;
};

/// The columns that were read from a file. Each cell is a number, and NaN if it is missing.
class Table {
 public:
  int64_t size() const { return cells_.size(); }
  CellStore::Row row(int64_t index) const { return cells_.row(index); }
  /// "" for one that is missing.
  std::string_view text(int64_t index, size_t column) const;
  std::optional<size_t> find(std::string_view name) const;
  /// For a message: the file, and the row as a spreadsheet numbers it.
  std::string place(int64_t index) const;
  std::string place_of_line(int64_t line) const;

  /// The row has the number of its line after its cells.
  void append(std::span<const double> row) { cells_.append(row); }

  std::filesystem::path path;
  std::vector<Column> columns;

 private:
  CellStore cells_;
};

struct TableRequest {
  struct Wanted {
    std::string name;
    ColumnKind kind;
    /// The option that names the column, for the error if it is absent. Empty, it may be absent.
    std::string option;
  };

  /// Of two with one name, the first counts.
  std::vector<Wanted> columns;
  ColumnKind others = ColumnKind::skip;
};

/// Reads CSV, TSV, Parquet, JSON Lines or a JSON list of objects. Throws InputError.
Table read_table(const std::filesystem::path& path, const TableFormatOptions& format,
                 TableRequest request);

/// Equal for the spellings that files give one name or value: "TRUE" and "True", or "1.0" and "1".
std::string spelling_key(std::string_view text);

/// Finds a value's place in a list: as it is spelled, or else by its `spelling_key`.
class ValueIndex {
 public:
  explicit ValueIndex(const std::vector<std::string>& values);
  /// -1 if it is not there.
  int32_t operator()(const std::string& value) const;

 private:
  std::unordered_map<std::string, int32_t> by_text_;
  std::unordered_map<std::string, int32_t> by_key_;
};

/// By size if all are numbers, and otherwise by their bytes.
void sort_values(std::vector<std::string>& values);

/// Warns if a column has values such as "Male" and "male", which count as two.
void warn_of_similar_values(const std::string& column, const std::vector<std::string>& values);

/// In quotes, cut short, and safe for a terminal.
std::string quoted_cell(std::string_view text);

}  // namespace fulmen::detail
