#include <fmt/format.h>
#include <fulmen/data/tables/table_builder.h>

#include <cmath>

namespace fulmen::detail {
namespace {

// A slip in a name would otherwise count as a missing value.
void require_same_columns(const TableBuilder& builder, const Row& first, const Row& row,
                          int64_t line) {
  for (const auto& [one, other] : {std::pair(&first, &row), std::pair(&row, &first)}) {
    for (const auto& [name, cell] : *one) {
      if (other->contains(name)) continue;
      builder.refuse_row(line, fmt::format("has other columns than row 1: only one of them has {}. "
                                           "For a missing value, give std::nullopt.",
                                           quoted_cell(name)));
    }
  }
}

void set_cell(CellBlock& block, int64_t row, size_t column, const Cell& cell) {
  if (const auto* text = std::get_if<std::string>(&cell.value))
    return block.set_text(row, column, *text, /*is_typed=*/true);
  const auto* number = std::get_if<double>(&cell.value);
  if (number == nullptr || std::isnan(*number)) return;
  if (block.takes_numbers(column)) return block.set_number(row, column, *number);
  block.set_text(row, column, fmt::format("{}", *number));
}

}  // namespace

Table table_of_rows(std::span<const Row> rows, const TableFormatOptions& format,
                    const TableRequest& request) {
  TableBuilder builder(format, request);
  std::vector<std::string> header;
  for (const auto& [name, cell] : rows.front()) header.push_back(name);
  const std::vector<std::optional<size_t>> columns = builder.set_header(header);
  CellBlock block = builder.new_block(std::ssize(rows));
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    require_same_columns(builder, rows.front(), rows[row], row + 1);
    block.set_line(row, row + 1);
    for (size_t place = 0; const auto& [name, cell] : rows[row]) {
      if (const std::optional<size_t> column = columns[place++])
        set_cell(block, row, *column, cell);
    }
  }
  builder.append(block, 0);
  builder.finish();
  return builder.take();
}

}  // namespace fulmen::detail
