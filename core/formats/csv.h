#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace fulmen::detail {

/// Text as one cell, which a spreadsheet will not run as a formula.
std::string csv_cell(std::string text);

/// Takes the first row off `text`. Quotes stay on their cells. Returns false when no whole row is
/// left: a last one without its line break may be half written.
bool take_csv_row(std::string_view& text, std::vector<std::string_view>& cells);
/// The text that `csv_cell` was given.
std::string csv_text(std::string_view cell);

}  // namespace fulmen::detail
