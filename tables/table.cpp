#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/tables/cell_block.h>
#include <fulmen/tables/table.h>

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
  schema.field("keep_default_na", keep_default_na, "NA, N/A, NaN, null, None and the like do too");
}

namespace detail {

std::string_view Table::text(int64_t index, size_t column) const {
  const double cell = row(index)[column];
  return std::isnan(cell) ? std::string_view() : columns[column].values[static_cast<size_t>(cell)];
}

std::optional<size_t> Table::find(std::string_view name) const {
  const auto found = std::ranges::find(columns, name, &Column::name);
  return found != columns.end() ? std::optional<size_t>(found - columns.begin()) : std::nullopt;
}

std::string Table::place(int64_t index) const {
  return place_of_line(static_cast<int64_t>(row(index)[columns.size()]));
}

std::string Table::place_of_line(int64_t line) const {
  return fmt::format("{}, row {}", path.string(), line);
}

std::string spelling_key(std::string_view text) {
  const std::optional<double> number = parse_number(trimmed(text));
  // Longer numbers would be rounded to one another.
  if (number && std::abs(*number) < 1e15) return fmt::format("{}", *number);
  return lowercase(composed(trimmed(text)));
}

ValueIndex::ValueIndex(const std::vector<std::string>& values) {
  for (int32_t place = 0; place < std::ssize(values); ++place) {
    by_text_.emplace(values[place], place);
    const auto [entry, is_new] = by_key_.emplace(spelling_key(values[place]), place);
    if (!is_new) entry->second = -1;
  }
}

int32_t ValueIndex::operator()(const std::string& value) const {
  if (const auto exact = by_text_.find(value); exact != by_text_.end()) return exact->second;
  const auto similar = by_key_.find(spelling_key(value));
  return similar != by_key_.end() ? similar->second : -1;
}

void sort_values(std::vector<std::string>& values) {
  std::ranges::sort(values);
  const auto number = [](const std::string& value) { return parse_number(value); };
  const auto is_finite = [&](const std::string& value) {
    return std::isfinite(number(value).value_or(NAN));
  };
  if (std::ranges::all_of(values, is_finite)) std::ranges::stable_sort(values, {}, number);
}

void warn_of_similar_values(const std::string& column, const std::vector<std::string>& values) {
  std::unordered_map<std::string, const std::string*> seen;
  for (const std::string& value : values) {
    const auto [first, is_new] = seen.emplace(spelling_key(value), &value);
    if (is_new) continue;
    warn(fmt::format("the column {} holds both {} and {}, which count as different values.",
                     quoted_cell(column), quoted_cell(*first->second), quoted_cell(value)));
    return;
  }
}

std::string quoted_cell(std::string_view text) {
  constexpr size_t kLongest = 60;
  std::string shown = printable(text.substr(0, kLongest));
  std::ranges::replace(shown, '\n', ' ');
  return fmt::format("'{}{}'", shown, text.size() > kLongest ? "..." : "");
}

}  // namespace detail
}  // namespace fulmen
