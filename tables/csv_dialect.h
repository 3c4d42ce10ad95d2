#pragma once

#include <fulmen/tables/table.h>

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

  char delimiter = ',';
  bool quoting = true;
  bool has_initial_spaces = false;
  int64_t rows_above_header = 0;
};

}  // namespace fulmen::detail
