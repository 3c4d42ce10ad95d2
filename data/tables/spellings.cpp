#include <fmt/format.h>
#include <fulmen/core/formats/encoding.h>
#include <fulmen/data/tables/cell_block.h>
#include <fulmen/data/tables/spellings.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <unicode/bytestream.h>
#include <unicode/normalizer2.h>

namespace fulmen::detail {
namespace {

std::string lookup_key(std::string_view text) {
  const std::optional<double> number = parse_number(trimmed(text));
  // Longer numbers would be rounded to one another.
  return number && std::abs(*number) < 1e15 ? fmt::format("{}", *number) : folded(text);
}

// Stricter than the lookup, since "01" and "1.10" may be other codes than "1" and "1.1". pandas
// writes whole numbers with ".0" if their column has a gap.
std::string merge_key(const Column& column, std::string_view text) {
  if (!column.is_typed && text.ends_with(".0") && parse_number(text)) text.remove_suffix(2);
  return folded(text);
}

// Short codes, such as letters or genotypes, can differ in case alone. A rare spelling is a slip.
bool may_case_matter(const std::string& key, const std::vector<size_t>& codes,
                     const std::vector<int64_t>& counts) {
  int64_t others = 0;
  for (const size_t code : std::span(codes).subspan(1)) others += counts[code];
  const bool is_short = key.size() <= 2 && key != "no" && key != "ok" && !parse_number(key);
  return (is_short || codes.size() > 3) && 20 * others > counts[codes.front()];
}

// By size if all are numbers, and otherwise by their bytes.
void sort_values(std::vector<std::string>& values) {
  std::ranges::sort(values);
  const auto number = [](const std::string& value) { return parse_number(value); };
  const auto is_finite = [&](const std::string& value) {
    return std::isfinite(number(value).value_or(NAN));
  };
  if (std::ranges::all_of(values, is_finite)) std::ranges::stable_sort(values, {}, number);
}

}  // namespace

std::string folded(std::string_view text) {
  UErrorCode status = U_ZERO_ERROR;
  std::string result;
  icu::StringByteSink<std::string> sink(&result);
  icu::Normalizer2::getNFKCCasefoldInstance(status)->normalizeUTF8(
      0, {text.data(), static_cast<int32_t>(text.size())}, sink, nullptr, status);
  std::ranges::replace_if(
      result, [](char letter) { return letter == '\t' || letter == '\n'; }, ' ');
  const auto are_spaces = [](char first, char second) { return first == ' ' && second == ' '; };
  result.erase(std::ranges::unique(result, are_spaces).begin(), result.end());
  result = std::string(trimmed(result));
  if (result.size() > 2 && result.ends_with('.') && std::ranges::count(result, '.') == 1)
    result.pop_back();
  return result;
}

ValueIndex::ValueIndex(const std::vector<std::string>& values) {
  for (int32_t place = 0; place < std::ssize(values); ++place) {
    by_text_.emplace(values[place], place);
    const auto [entry, is_new] = by_key_.emplace(lookup_key(values[place]), place);
    if (!is_new) entry->second = -1;
  }
}

int32_t ValueIndex::operator()(const std::string& value) const {
  if (const auto exact = by_text_.find(value); exact != by_text_.end()) return exact->second;
  const auto similar = by_key_.find(lookup_key(value));
  return similar != by_key_.end() ? similar->second : -1;
}

DistinctValues::DistinctValues(const Column& column, const std::vector<int64_t>& counts) {
  std::map<std::string, std::vector<size_t>> groups;
  for (size_t code = 0; code < counts.size(); ++code) {
    if (counts[code] > 0) groups[merge_key(column, column.values[code])].push_back(code);
  }
  for (auto& [key, codes] : groups) {
    std::ranges::sort(codes, {}, [&](size_t code) {
      return std::pair(-counts[code], std::string_view(column.values[code]));
    });
    if (doubtful.empty() && may_case_matter(key, codes, counts))
      doubtful = {column.values[codes[0]], column.values[codes[1]]};
  }
  for (const auto& [key, codes] : groups) {
    for (const size_t code : std::span(codes).first(doubtful.empty() ? 1 : codes.size()))
      values.push_back(column.values[code]);
  }
  sort_values(values);
}

}  // namespace fulmen::detail
