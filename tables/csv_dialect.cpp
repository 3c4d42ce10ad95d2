#include <fulmen/core/encoding.h>
#include <fulmen/tables/cell_block.h>
#include <fulmen/tables/csv_dialect.h>

#include <algorithm>
#include <arrow/csv/parser.h>

namespace fulmen::detail {
namespace {

constexpr int64_t kMostTitleRows = 100;

// A row is likelier to be the header if it has more of the wanted names, then if it has no numbers,
// and then if it has more cells filled. A title fills few.
using Likeness = std::tuple<size_t, bool, size_t>;

Likeness likeness_to_header(const std::vector<std::string>& cells, const ValueIndex& wanted) {
  std::unordered_set<int32_t> found;
  size_t filled = 0;
  bool has_number = false;
  for (const std::string& cell : cells) {
    if (trimmed(cell).empty()) continue;
    ++filled;
    has_number = has_number || parse_number(trimmed(cell));
    found.insert(wanted(cell));
  }
  found.erase(-1);
  // pandas leaves the cell above its index empty.
  if (filled > 0 && filled + 1 == cells.size() && cells.front().empty()) ++filled;
  return {found.size(), filled > 1 && (!has_number || !found.empty()), filled};
}

std::string_view first_lines(std::string_view text, int64_t count) {
  size_t end = 0;
  for (; count > 0 && end < text.size(); --count)
    end = std::min(text.find('\n', end), text.size()) + 1;
  return text.substr(0, end);
}

}  // namespace

void InitialSpaceFilter::append(std::string_view piece, std::string& to) {
  for (const char letter : piece) {
    if (place_ == Place::quoted) {
      if (letter == '"') place_ = Place::after_quote;
    } else if (letter == delimiter_ || letter == '\n') {
      place_ = Place::cell_start;
    } else if (letter == ' ' && place_ == Place::cell_start) {
      continue;
    } else {
      place_ = letter == '"' && place_ != Place::unquoted ? Place::quoted : Place::unquoted;
    }
    to += letter;
  }
}

arrow::csv::ParseOptions CsvDialect::parse_options() const {
  // Empty lines are kept, so that rows have the numbers that a spreadsheet shows.
  return {.delimiter = delimiter,
          .quoting = quoting,
          .newlines_in_values = true,
          .ignore_empty_lines = false};
}

std::optional<std::vector<std::string>> CsvDialect::take_row(std::string_view& text) const {
  arrow::csv::BlockParser parser(parse_options(), -1, -1, /*max_num_rows=*/1);
  uint32_t length = 0;
  if (!parser.Parse(text, &length).ok() || parser.num_rows() == 0) return std::nullopt;
  text.remove_prefix(length);
  std::vector<std::string> cells;
  const arrow::Status status = parser.VisitLastRow([&](const uint8_t* cell, uint32_t size, bool) {
    cells.emplace_back(reinterpret_cast<const char*>(cell), size);
    return arrow::Status::OK();
  });
  return status.ok() ? std::optional(cells) : std::nullopt;
}

CsvDialect CsvDialect::of(std::string_view start, const TableFormatOptions& format,
                          const TableRequest& request) {
  if (format.delimiter && (format.delimiter->size() != 1 || format.delimiter == "\n"))
    throw OptionError("data.delimiter", "must be one ASCII character, or the word tab.");
  std::vector<std::string> names;
  names.reserve(request.columns.size());
  for (const TableRequest::Wanted& column : request.columns) names.push_back(column.name);
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  const ValueIndex wanted(names);

  // Enough for the rows that may be the header, even if their cells have several lines.
  if (!format.skip_rows) start = first_lines(start, 10 * kMostTitleRows);
  CsvDialect best{.quoting = format.quoting, .rows_above_header = format.skip_rows.value_or(0)};
  std::optional<Likeness> best_likeness;
  for (const char delimiter : format.delimiter.value_or(",;\t|")) {
    CsvDialect dialect{delimiter, format.quoting};
    std::string filtered;
    InitialSpaceFilter(delimiter).append(start, filtered);
    std::string_view rest = filtered;
    for (int64_t row = 0; row <= format.skip_rows.value_or(kMostTitleRows); ++row) {
      const auto cells = dialect.take_row(rest);
      if (!cells) break;
      const Likeness likeness = likeness_to_header(*cells, wanted);
      if (row < format.skip_rows.value_or(0) || likeness <= best_likeness) continue;
      best_likeness = likeness;
      best = {delimiter, format.quoting, false, row};
    }
  }
  // Elsewhere than in the header, such a space may be a part of a text.
  std::optional<std::vector<std::string>> header;
  for (int64_t row = 0; row <= best.rows_above_header && (row == 0 || header); ++row)
    header = best.take_row(start);
  const auto has_space = [](const std::string& cell) { return cell.starts_with(' '); };
  best.has_initial_spaces = header && std::ranges::any_of(*header, has_space);
  return best;
}

}  // namespace fulmen::detail
