#pragma once

#include <fulmen/data/tables/table.h>

#include <functional>

namespace arrow::csv {
struct ParseOptions;
}

namespace fulmen::detail {

/// Drops the spaces that follow a delimiter outside quotes. Arrow would take a quote after them for
/// an ordinary character.
class InitialSpaceFilter {
 public:
  explicit InitialSpaceFilter(char delimiter) : delimiter_(delimiter) {}
  /// The text may come in pieces.
  void append(std::string_view piece, std::string& to);

 private:
  enum class Place : uint8_t { cell_start, unquoted, quoted, after_quote };
  char delimiter_;
  Place place_ = Place::cell_start;
};

/// How a CSV file is written, as its start shows.
struct CsvDialect {
  /// The header is the row that has the columns which are wanted. Throws InputError.
  static CsvDialect of(std::string_view start, const TableFormatOptions& format,
                       const TableRequest& request);

  arrow::csv::ParseOptions parse_options() const;
  /// The cells of the first row, which is taken off the text. Nothing if it does not end there.
  std::optional<std::vector<std::string>> take_row(std::string_view& text) const;
  /// Shows `visit` the number, from 1, and the text of each row but the empty lines, until it
  /// returns false.
  void visit_rows(std::string_view text, size_t most_cells,
                  const std::function<bool(int64_t, std::string_view)>& visit) const;
  /// The number of a row in which stray quotes seem to enclose whole rows of `cells` cells, or 0.
  int64_t row_that_swallows_others(std::string_view text, size_t cells) const;

  char delimiter = ',';
  bool quoting = true;
  bool has_initial_spaces = false;
  int64_t rows_above_header = 0;
};

}  // namespace fulmen::detail
