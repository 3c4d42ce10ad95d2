#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/cell_block.h>
#include <fulmen/data/tables/csv_dialect.h>
#include <fulmen/data/tables/spellings.h>

#include <algorithm>
#include <arrow/csv/parser.h>
#include <unordered_set>

namespace fulmen::detail {
namespace {

constexpr int64_t kMostTitleRows = 100;

// A row is likelier to be the header if it has more of the wanted names, then if it has no numbers,
// and then if it has more cells filled. A title fills few.
using Likeness = std::tuple<size_t, bool, size_t>;

struct HeaderCandidate {
  HeaderCandidate(const std::vector<std::string>& cells, const ValueIndex& wanted) {
    std::unordered_set<int32_t> found;
    bool has_number = false;
    for (size_t place = 0; place < cells.size(); ++place) {
      if (trimmed(cells[place]).empty()) continue;
      ++filled;
      has_number = has_number || parse_number(trimmed(cells[place]));
      const int32_t name = wanted(cells[place]);
      if (name >= 0 && found.insert(name).second) places.push_back(place);
    }
    // pandas leaves the cell above its index empty.
    if (filled > 0 && filled + 1 == cells.size() && cells.front().empty()) ++filled;
    likeness = {found.size(), filled > 1 && (!has_number || !found.empty()), filled};
  }

  size_t filled = 0;
  /// The cells that hold a wanted name.
  std::vector<size_t> places;
  Likeness likeness;
};

// A wanted name may be a value too, as the class "spam" is. It then repeats down its column.
bool is_sample(std::span<const HeaderCandidate> rows, size_t index) {
  const HeaderCandidate& row = rows[index];
  const auto repeats_it = [&](const HeaderCandidate& other) {
    return other.filled > 1 && other.places == row.places;
  };
  if (row.places.empty() || index == 0) return false;
  return std::ranges::any_of(rows.first(index), repeats_it) ||
         (row.places.size() == 1 && rows[index - 1].filled >= row.filled &&
          std::ranges::any_of(rows.subspan(index + 1), repeats_it));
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

void CsvDialect::visit_rows(std::string_view text, size_t most_cells,
                            const std::function<bool(int64_t, std::string_view)>& visit) const {
  // Arrow shows a row's text only if its number of cells is wrong, so ask for one cell too many.
  arrow::csv::ParseOptions options = parse_options();
  options.invalid_row_handler = [&](const arrow::csv::InvalidRow& row) {
    return visit(row.number, row.text) ? arrow::csv::InvalidRowResult::Skip
                                       : arrow::csv::InvalidRowResult::Error;
  };
  arrow::csv::BlockParser parser(options, static_cast<int32_t>(most_cells + 1), /*first_row=*/1,
                                 std::numeric_limits<int32_t>::max());
  uint32_t length = 0;
  std::ignore = parser.Parse(text, &length);
}

int64_t CsvDialect::row_that_swallows_others(std::string_view text, size_t cells) const {
  // Prose has commas and semicolons, so one of those in a quoted text says little.
  const size_t least_delimiters = delimiter == ',' || delimiter == ';' ? 2 : 1;
  const auto is_whole_row = [&](const std::string& line) {
    return std::ranges::count(line, delimiter) + 1 == static_cast<int64_t>(cells);
  };
  int64_t first = 0;
  visit_rows(text, cells, [&](int64_t number, std::string_view row) {
    if (row.find('\n') == std::string_view::npos) return true;
    const std::vector<std::string> lines = split(row, '\n');
    // Any other cell of several lines shows that the file's writer does quote.
    const bool are_rows = std::ranges::all_of(lines, is_whole_row);
    if (!are_rows) {
      first = 0;
    } else if (first == 0 && (lines.size() - 1) * (cells - 1) >= least_delimiters) {
      first = number;
    }
    return are_rows;
  });
  return first;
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
  const bool quoting = format.quoting.value_or(true);
  CsvDialect best{.quoting = quoting, .rows_above_header = format.skip_rows.value_or(0)};
  std::optional<Likeness> best_likeness;
  for (const char delimiter : format.delimiter.value_or(",;\t|")) {
    const CsvDialect dialect{delimiter, quoting};
    std::string filtered;
    InitialSpaceFilter(delimiter).append(start, filtered);
    std::string_view rest = filtered;
    std::vector<HeaderCandidate> rows;
    while (std::ssize(rows) <= format.skip_rows.value_or(kMostTitleRows)) {
      const auto cells = dialect.take_row(rest);
      if (!cells) break;
      rows.emplace_back(*cells, wanted);
    }
    for (int64_t row = format.skip_rows.value_or(0); row < std::ssize(rows); ++row) {
      if (rows[row].likeness <= best_likeness || (!format.skip_rows && is_sample(rows, row)))
        continue;
      best_likeness = rows[row].likeness;
      best = {delimiter, quoting, false, row};
    }
  }
  // Only the header decides: in other rows, a space after a delimiter may belong to the text.
  std::optional<std::vector<std::string>> header;
  for (int64_t row = 0; row <= best.rows_above_header && (row == 0 || header); ++row)
    header = best.take_row(start);
  const auto has_space = [](const std::string& cell) { return cell.starts_with(' '); };
  best.has_initial_spaces = header && std::ranges::any_of(*header, has_space);
  return best;
}

}  // namespace fulmen::detail
