#include <fulmen/core/formats/csv.h>

namespace fulmen::detail {
namespace {

bool starts_formula(std::string_view text) { return text.find_first_of("=+-@\t\r") == 0; }

}  // namespace

std::string csv_cell(std::string text) {
  if (starts_formula(text)) text.insert(0, "'");
  if (text.find_first_of(",\"\r\n") == std::string::npos) return text;
  std::string quoted = "\"";
  for (const char letter : text) quoted.append(letter == '"' ? 2 : 1, letter);
  return quoted + '"';
}

bool take_csv_row(std::string_view& text, std::vector<std::string_view>& cells) {
  cells.clear();
  bool quoted = false;
  for (size_t start = 0, at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') quoted = !quoted;
    if (quoted || (letter != ',' && letter != '\n')) continue;
    cells.emplace_back(text.data() + start, at - start);
    start = at + 1;
    if (letter == ',') continue;
    if (cells.back().ends_with('\r')) cells.back().remove_suffix(1);
    text.remove_prefix(start);
    return true;
  }
  return false;
}

std::string csv_text(std::string_view cell) {
  if (cell.size() >= 2 && cell.front() == '"') cell = cell.substr(1, cell.size() - 2);
  if (cell.starts_with('\'') && starts_formula(cell.substr(1))) cell.remove_prefix(1);
  std::string text;
  for (size_t at = 0; at < cell.size(); at += cell[at] == '"' ? 2 : 1) text += cell[at];
  return text;
}

}  // namespace fulmen::detail
