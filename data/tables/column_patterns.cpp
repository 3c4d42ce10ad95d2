#include <fulmen/core/formats/encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/data/tables/column_patterns.h>
#include <fulmen/data/tables/spellings.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <map>
#include <set>

namespace fulmen::detail {
namespace {

constexpr std::string_view kDigits = "0123456789";
// Enough of a column to judge it by.
constexpr size_t kMostSampledCells = 1000;

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, word) > 0;
}

bool has_only(std::string_view text, std::u32string_view allowed) {
  while (!text.empty()) {
    const auto [code, length] = first_character(text);
    if (length == 0 || allowed.find(code) == std::u32string_view::npos) return false;
    text.remove_prefix(length);
  }
  return true;
}

// Digits that are grouped in threes, or as in India, and may have a fraction.
bool is_grouped_numeral(std::string_view text) {
  std::vector<size_t> runs;
  std::vector<std::string_view> marks;
  while (!text.empty()) {
    runs.push_back(std::min(text.find_first_not_of(kDigits), text.size()));
    text.remove_prefix(runs.back());
    if (text.empty()) break;
    marks.push_back(text.substr(0, text.find_first_of(kDigits)));
    text.remove_prefix(marks.back().size());
  }
  const bool has_fraction = !marks.empty() && is_among(marks.back(), {".", ","}) &&
                            (marks.size() == 1 || marks.back() != marks.front());
  if (has_fraction) marks.pop_back();
  for (size_t place = 0; place < marks.size(); ++place) {
    const size_t run = runs[place + 1];
    const bool is_indian = run == 2 && marks[place] == "," && place + 1 < marks.size();
    if (runs.front() > 3 || (run != 3 && !is_indian) || marks[place] != marks.front() ||
        !is_among(marks[place], {",", ".", "'", " ", "\u00A0", "\u202F", "\u2019"}))
      return false;
  }
  return true;
}

// A text, cut before its first digit and after its last.
struct Affixed {
  explicit Affixed(std::string_view text) {
    const size_t start = text.find_first_of(kDigits);
    if (start == std::string_view::npos) return;
    // The last digit of "12 m2" belongs to the unit.
    const auto is_letter = [](unsigned char letter) { return std::isalpha(letter) != 0; };
    const size_t unit = std::find_if(text.begin() + start, text.end(), is_letter) - text.begin();
    const size_t end = text.substr(0, unit).find_last_of(kDigits) + 1;
    prefix = text.substr(0, start);
    numeral = text.substr(start, end - start);
    suffix = text.substr(end);
  }

  std::string_view prefix;
  std::string_view numeral;
  std::string_view suffix;
};

constexpr std::u32string_view kNumberSigns = U"$%.()+- \u00A0\u202F\u00A3\u00A5\u20AC\u20B9\u2212";

bool is_amount(const Affixed& text) {
  const auto& [prefix, numeral, suffix] = text;
  // "EUR 12.50" is one, and "pet 12" is not.
  const bool has_cents =
      numeral.size() > 3 && is_among(numeral.substr(numeral.size() - 3, 1), {".", ","});
  const bool is_phone_number = prefix == "+" && numeral.size() > 9;
  return !numeral.empty() && is_grouped_numeral(numeral) && !is_phone_number &&
         (has_only(prefix, kNumberSigns) || is_among(prefix, {"<", ">", "~"}) ||
          (has_cents && prefix.size() <= 4 && (prefix.ends_with(' ') || prefix.ends_with('$'))));
}

bool is_named_like_time(const std::string& name) {
  const std::string lower = lowercase(name);
  const auto is_word_of_time = [](const std::string& word) {
    return is_among(word, {"t", "time", "year", "yr", "quarter", "month", "week", "day", "age"});
  };
  return std::ranges::any_of(split(lower, '_'), is_word_of_time);
}

bool is_sum_of_rows_above(const Table& table, int64_t last, size_t column) {
  const double total = table.row(last)[column];
  double sum = 0;
  int64_t parts = 0;
  for (int64_t row = 0; row < last; ++row) {
    const double cell = table.row(row)[column];
    if (std::abs(cell) >= std::abs(total)) return false;
    if (std::isnan(cell) || cell == 0) continue;
    sum += cell;
    ++parts;
  }
  // A sheet rounds what it shows, and not what it adds.
  return parts >= 3 && std::abs(sum - total) <= 2e-3 * std::abs(total);
}

bool is_label_of_totals(const Table& table, int64_t last, size_t column) {
  if (table.columns[column].has_too_many) return false;
  std::string label = folded(table.text(last, column));
  if (label.ends_with(':')) label.pop_back();
  if (!is_among(label, {"total", "totals", "grand total", "sum", "average", "mean"})) return false;
  for (int64_t row = 0; row < last; ++row) {
    if (table.row(row)[column] == table.row(last)[column]) return false;
  }
  return true;
}

}  // namespace

bool is_decorated_number(std::string_view text) {
  const Affixed parts(text);
  return is_amount(parts) && has_only(parts.prefix, kNumberSigns) &&
         has_only(parts.suffix, kNumberSigns);
}

bool are_amounts(const std::vector<std::string>& values) {
  const std::span sample = std::span(values).first(std::min(values.size(), kMostSampledCells));
  size_t amounts = 0;
  std::set<std::string_view> units;
  for (const std::string& value : sample) {
    const Affixed parts(value);
    if (!is_amount(parts)) continue;
    // Only codes have zeros in front.
    if (parts.numeral.starts_with('0') && parts.numeral.find_first_of(kDigits, 1) == 1)
      return false;
    ++amounts;
    units.insert(trimmed(parts.suffix));
  }
  return amounts > 0 && 10 * amounts >= 8 * sample.size() && units.size() <= 3;
}

bool is_named_like_ids(const std::string& name) {
  if (!lowercase(name).ends_with("id")) return false;
  if (name.size() == 2) return true;
  // Not "valid" or "COVID".
  const auto before = static_cast<unsigned char>(name[name.size() - 3]);
  return std::ispunct(before) != 0 || before == ' ' ||
         (std::isupper(before) == 0 && name[name.size() - 2] == 'I');
}

Numbering numbering_of(const Table& table, size_t column) {
  std::vector<double> cells;
  for (int64_t row = 0; row < table.size() && cells.size() < kMostSampledCells; ++row) {
    const double cell = table.row(row)[column];
    if (std::isnan(cell)) continue;
    if (cell != std::floor(cell)) return Numbering::none;
    cells.push_back(cell);
  }
  const bool is_in_order =
      std::ranges::is_sorted(cells) || std::ranges::is_sorted(cells, std::greater());
  std::ranges::sort(cells);
  const size_t count = cells.size();
  cells.erase(std::ranges::unique(cells).begin(), cells.end());
  if (cells.size() <= 2) return Numbering::none;
  const std::string& name = table.columns[column].name;
  if (is_named_like_ids(name))
    return 2 * cells.size() > count || name.size() == 2 ? Numbering::ids : Numbering::codes;
  // Shuffled, row numbers still fill their range. Some rows may be gone, and a few there twice.
  const double spread = (cells.back() - cells.front() + 1) / static_cast<double>(table.size());
  const bool is_dense = spread > 0.9 && spread < 1.25;
  if (count < 5 || 100 * cells.size() < 98 * count || (!is_in_order && !is_dense))
    return Numbering::none;
  if (is_among(folded(name), {"index", "idx", "row", "rowname", "rownames", "row_number", "no",
                              "nr", "#", "key"}))
    return Numbering::ids;
  return count >= 20 && !is_named_like_time(name) ? Numbering::counts_rows : Numbering::none;
}

bool is_grouped_by(const Table& table, size_t target, size_t column) {
  std::map<double, double> ordered;
  const int64_t stride = table.size() / static_cast<int64_t>(kMostSampledCells) + 1;
  for (int64_t row = 0; row < table.size(); row += stride) {
    const CellStore::Row cells = table.row(row);
    if (!std::isnan(cells[column] + cells[target])) ordered.emplace(cells[column], cells[target]);
  }
  std::vector<double> values;
  values.reserve(ordered.size());
  for (const auto& [place, value] : ordered) values.push_back(value);
  const bool is_number = table.columns[target].kind == ColumnKind::number;
  const auto difference = [&](size_t first, size_t second) {
    const double gap = std::abs(values[first] - values[second % values.size()]);
    return is_number ? gap : std::min(gap, 1.0);
  };
  // Neighbours are then more alike than rows that lie a third or a half of the table apart.
  double near = 0;
  double far = 0;
  for (size_t place = 0; place < values.size(); ++place) {
    near += 2 * difference(place, place + 1);
    far +=
        difference(place, place + values.size() / 3) + difference(place, place + values.size() / 2);
  }
  return near < 0.6 * far;
}

std::optional<int64_t> first_row_of_totals(const Table& table) {
  for (int64_t row = std::max<int64_t>(table.size() - 3, 3); row < table.size(); ++row) {
    int64_t numbers = 0;
    int64_t sums = 0;
    bool is_labelled = false;
    for (size_t column = 0; column < table.columns.size(); ++column) {
      const ColumnKind kind = table.columns[column].kind;
      if (kind == ColumnKind::text || std::isnan(table.row(row)[column])) continue;
      if (kind == ColumnKind::number) {
        ++numbers;
        sums += is_sum_of_rows_above(table, row, column) ? 1 : 0;
      } else {
        is_labelled = is_labelled || is_label_of_totals(table, row, column);
      }
    }
    if (numbers > 0 && (is_labelled || 2 * sums >= numbers)) return row;
  }
  return std::nullopt;
}

}  // namespace fulmen::detail
