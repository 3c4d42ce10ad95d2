#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/tables/cell_block.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace fulmen::detail {
namespace {

// pandas' list.
constexpr std::string_view kMissingCells[] = {
    "NA",   "N/A", "n/a",  "NaN",  "nan",    "-NaN",    "-nan",    "NULL",     "null",
    "None", "#NA", "#N/A", "<NA>", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN", "#N/A N/A"};

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

size_t digits_at(std::string_view text, size_t place) {
  return std::find_if_not(text.begin() + place, text.end(), is_digit) - text.begin() - place;
}

// Only where three digits follow, so that 1,5 does not become 15.
void remove_thousands(std::string& text, std::string_view mark) {
  for (size_t place = text.find(mark); place != std::string::npos; place = text.find(mark, place)) {
    if (place == 0 || digits_at(text, place + mark.size()) != 3) return;
    text.erase(place, mark.size());
  }
}

// Returning a std::optional for each cell would add half to the time of parsing it.
double number_or_nan(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double number = 0;
  const char* const last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, number);
  return end == last && error == std::errc() ? number : NAN;
}

}  // namespace

std::optional<double> parse_number(std::string_view text) {
  const double number = number_or_nan(text);
  return std::isnan(number) ? std::nullopt : std::optional(number);
}

bool is_missing_marker(std::string_view text) {
  return std::ranges::count(kMissingCells, text) > 0;
}

void CellCounts::add(const CellCounts& other, int64_t lines_before) {
  const auto keep_first = [&](Example& own, const Example& later) {
    if (own.line == 0 && later.line != 0) own = {later.line + lines_before, later.text};
  };
  numbers += other.numbers;
  words += other.words;
  typed += other.typed;
  has_na = has_na || other.has_na;
  keep_first(first_word, other.first_word);
  keep_first(first_infinite, other.first_infinite);
  keep_first(point.first, other.point.first);
  keep_first(comma.first, other.comma.first);
  point.is_certain = point.is_certain || other.point.is_certain;
  comma.is_certain = comma.is_certain || other.comma.is_certain;
}

int32_t Dictionary::add(std::string_view text) {
  if (const auto known = codes_.find(text); known != codes_.end()) return known->second;
  const auto code = static_cast<int32_t>(texts_.size());
  return codes_[texts_.emplace_back(text)] = code;
}

CellBlock::CellBlock(const std::vector<Column>& columns, const TableFormatOptions& format,
                     int64_t rows)
    : format_(&format),
      columns_(columns.size()),
      rows_(rows),
      cells_(rows * (columns.size() + 1), NAN) {
  for (size_t column = 0; column < columns.size(); ++column)
    columns_[column].kind = columns[column].kind;
  if (format.thousands == "." || format.thousands == ",")
    decimal_ = format.thousands == "." ? ',' : '.';
  if (format.decimal) decimal_ = format.decimal->front();
}

CellCounts::Example CellBlock::example(int64_t row, std::string_view text) {
  return {static_cast<int64_t>(cell(row, columns_.size())), std::string(text)};
}

void CellBlock::note_mark(CellCounts::DecimalMark& use, char mark, int64_t row,
                          std::string_view text) {
  const size_t place = use.is_certain || decimal_ != 0 ? std::string::npos : text.find(mark);
  if (place == std::string::npos) return;
  if (use.first.line == 0) use.first = example(row, text);
  const size_t start = std::ranges::find_if(text, is_digit) - text.begin();
  use.is_certain = start > place || text[start] == '0' || place - start > 3 ||
                   text.size() != place + 4 || digits_at(text, place + 1) != 3;
}

bool CellBlock::set_numeral(int64_t row, size_t column, std::string_view text) {
  constexpr std::string_view kMinus = "\u2212";
  CellCounts& counts = columns_[column].counts;
  double number = decimal_ == ',' ? NAN : number_or_nan(text);
  if (std::isnan(number) && std::ranges::any_of(text, is_digit)) {
    std::string plain(text);
    if (plain.starts_with(kMinus)) plain.replace(0, kMinus.size(), "-");
    if (format_->thousands == "space") {
      for (const char* space : {" ", "\u00A0", "\u202F"}) remove_thousands(plain, space);
    } else if (format_->thousands) {
      remove_thousands(plain, *format_->thousands);
    }
    if (decimal_ == ',' && plain.find('.') != std::string::npos) return false;
    if (decimal_ != '.') std::ranges::replace(plain, ',', '.');
    number = number_or_nan(plain);
    if (!std::isnan(number)) note_mark(counts.comma, ',', row, text);
  }
  if (std::isnan(number)) return false;
  note_mark(counts.point, '.', row, text);
  set_number(row, column, number);
  return true;
}

void CellBlock::set_number(int64_t row, size_t column, double number) {
  const auto means_it = [&](const std::string& text) { return parse_number(text) == number; };
  if (std::isnan(number) || std::ranges::any_of(format_->na_values, means_it)) return;
  CellCounts& counts = columns_[column].counts;
  ++counts.numbers;
  if (std::isinf(number) && counts.first_infinite.line == 0)
    counts.first_infinite = example(row, number > 0 ? "inf" : "-inf");
  cell(row, column) = number;
}

void CellBlock::set_text(int64_t row, size_t column, std::string_view text, bool is_typed) {
  ColumnPart& part = columns_[column];
  if (part.kind == ColumnKind::text) {
    cell(row, column) = static_cast<double>(part.texts.size());
    part.texts.emplace_back(text);
    return;
  }
  text = trimmed(text);
  if (text.empty() || std::ranges::count(format_->na_values, text) > 0) return;
  if (part.kind != ColumnKind::category && set_numeral(row, column, text)) {
    if (is_typed && !std::isnan(cell(row, column))) ++part.counts.typed;
    return;
  }
  if (format_->keep_default_na && is_missing_marker(text)) {
    if (!is_typed && text == "NA") part.counts.has_na = true;
    // Of pandas' markers, "None" alone is an ordinary word too.
    if (part.kind == ColumnKind::number || (!is_typed && text != "None")) return;
    if (part.kind == ColumnKind::infer) {
      part.markers.emplace_back(row, text);
      return;
    }
  }
  if (is_typed) ++part.counts.typed;
  if (part.counts.words++ == 0) part.counts.first_word = example(row, text);
  cell(row, column) = part.words.add(text);
}

}  // namespace fulmen::detail
