#pragma once

#include <fulmen/core/mapped_file.h>
#include <fulmen/data/tables/cell_block.h>

namespace fulmen::detail {

/// Collects a file's cells, whatever its format, and decides what each column holds.
class TableBuilder {
 public:
  TableBuilder(const std::filesystem::path& path, const TableFormatOptions& format,
               const TableRequest& request);
  /// For rows in memory.
  TableBuilder(const TableFormatOptions& format, const TableRequest& request);

  const Table& table() const { return table_; }
  const TableFormatOptions& format() const { return format_; }
  const TableRequest& request() const { return request_; }

  /// Starts the table afresh. Returns its column for each of the file's, unless that is not read.
  /// `declared` has what the file says of its columns: `skip` for an index, or `category`.
  std::vector<std::optional<size_t>> set_header(
      const std::vector<std::string>& header,
      const std::unordered_map<std::string, ColumnKind>& declared = {});
  /// Any thread may call it.
  CellBlock new_block(int64_t rows) const { return {table_.columns, format_, rows}; }
  void append(CellBlock& block, int64_t lines_before);
  [[noreturn]] void refuse_row(int64_t line, std::string_view problem) const;

  /// Throws InputError if a column's cells do not fit together. Returns the columns that turned out
  /// to be categories after some cells were taken for numbers, and must be read again.
  std::vector<TableRequest::Wanted> finish();
  void drop_last_rows(int64_t count) { table_.truncate(table_.size() - count); }
  Table take() { return std::move(table_); }

  /// Semicolons between cells suggest that a point may group digits.
  bool has_semicolons = false;

 private:
  /// The request's advice for a file with these columns, or else `usual`.
  std::string advice_for(const std::vector<std::string>& names, std::string usual) const;
  std::vector<std::string> respelled(std::vector<std::string> names) const;
  /// The table's code for each of the block's words or texts.
  std::vector<double> merge_values(size_t column, CellBlock::ColumnPart& part);
  void place_markers(CellBlock& block, size_t column);
  void check_encoding(CellBlock& block, int64_t lines_before) const;
  void check_numbers(size_t column) const;
  void check_decimal_marks() const;
  [[noreturn]] void refuse(size_t column, const CellCounts::Example& cell,
                           std::string_view problem) const;

  const TableFormatOptions& format_;
  const TableRequest& request_;
  Table table_;
  std::vector<CellCounts> counts_;
  std::deque<Dictionary> dictionaries_;
};

// One for each format.
void read_csv(const MappedFile& file, TableBuilder& builder);
void read_parquet(TableBuilder& builder);
void read_json(const MappedFile& file, TableBuilder& builder);

}  // namespace fulmen::detail
