#pragma once

#include <fulmen/data/samples.h>
#include <fulmen/data/tables/cell_store.h>
#include <fulmen/data/tables/table_options.h>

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
  /// The file itself says that the cells are text, as Parquet and JSON can.
  bool is_typed = false;
  /// A cell "NA" was taken for missing, as the default has it.
  bool has_na = false;
};

/// The columns that were read from a file. Each cell is a number, and NaN if it is missing. After
/// its cells, a row has the number of its line in the file.
class Table : public CellStore {
 public:
  /// "" for one that is missing.
  std::string_view text(int64_t index, size_t column) const;
  std::optional<size_t> find(const std::string& name) const;
  /// For a message: the file, and the row as a spreadsheet numbers it.
  std::string place(int64_t index) const;
  std::string place_of_line(int64_t line) const;

  /// False if another column has its name.
  bool add_column(Column column);

  std::filesystem::path path;
  bool is_in_memory = false;
  std::vector<Column> columns;
  /// The names of the file's columns, read or not.
  std::vector<std::string> header;
  /// Where rows of totals start, if the option `totals` has not said what to do with them.
  std::optional<int64_t> totals_row;

 private:
  std::unordered_map<std::string, size_t> column_by_name_;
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
  /// A CSV row whose cells are all empty is kept, as pandas keeps it. A blank line never is.
  bool keeps_empty_rows = false;
  /// A list or an object is read as its JSON text, and not refused.
  bool keeps_structures = false;
  /// Ends that refusal, in place of the usual advice.
  std::optional<std::string> advice_if_nested;
  /// What to say of a file that lacks a column, but has one of these.
  std::unordered_map<std::string, std::string> advice_by_column;
};

/// Reads CSV, TSV, Parquet, JSON Lines or a JSON list of objects. Throws InputError.
Table read_table(const std::filesystem::path& path, const TableFormatOptions& format,
                 TableRequest request);

/// The same for rows in memory, which must all have the same columns.
Table table_of_rows(std::span<const Row> rows, const TableFormatOptions& format,
                    const TableRequest& request);

/// In quotes, cut short, and safe for a terminal.
std::string quoted_cell(std::string_view text);

}  // namespace fulmen::detail
