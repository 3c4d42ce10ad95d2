#include <fmt/format.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/table.h>

#include <algorithm>
#include <cmath>

namespace fulmen {

void TableFormatOptions::describe(Schema& schema) {
  schema.field("delimiter", delimiter, "The character between cells, or tab; by default detected")
      .alias("tab", "\t")
      .alias("\\t", "\t");
  schema.field("decimal", decimal, "The decimal mark; by default detected").one_of({".", ","});
  schema.field("thousands", thousands, "The mark between groups of digits, as in 1,200")
      .one_of({",", ".", "'", "space"});
  schema.field("skip_rows", skip_rows, "The rows above the header; by default detected").min(0);
  schema.field("encoding", encoding, "Of a file without a byte-order mark, such as windows-1252");
  schema.field("quoting", quoting, "False if quotes are ordinary characters, as in some TSV files");
  schema.field("na_values", na_values, "More cells that mean a missing value, such as ? or -999");
  schema.field("keep_default_na", keep_default_na, "NA, N/A, NaN, null and the like do too");
  schema.field("totals", totals, "What to do with a last row that sums up the others")
      .one_of({"refuse", "drop", "keep"});
}

namespace detail {

std::string_view Table::text(int64_t index, size_t column) const {
  const double cell = row(index)[column];
  return std::isnan(cell) ? std::string_view() : columns[column].values[static_cast<size_t>(cell)];
}

std::optional<size_t> Table::find(const std::string& name) const {
  const auto found = column_by_name_.find(name);
  return found != column_by_name_.end() ? std::optional(found->second) : std::nullopt;
}

bool Table::add_column(Column column) {
  if (!column_by_name_.emplace(column.name, columns.size()).second) return false;
  columns.push_back(std::move(column));
  return true;
}

std::string Table::place(int64_t index) const {
  return place_of_line(static_cast<int64_t>(row(index)[columns.size()]));
}

std::string Table::place_of_line(int64_t line) const {
  return fmt::format("{}, row {}", path.string(), line);
}

std::string quoted_cell(std::string_view text) {
  constexpr size_t kLongest = 60;
  std::string shown = printable(text.substr(0, kLongest));
  std::ranges::replace(shown, '\n', ' ');
  return fmt::format("'{}{}'", shown, text.size() > kLongest ? "..." : "");
}

}  // namespace detail
}  // namespace fulmen
