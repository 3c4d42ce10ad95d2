#include <fmt/format.h>
#include <fulmen/data/tables/cell_block.h>
#include <fulmen/data/tables/row_encoder.h>

#include <algorithm>
#include <cmath>

namespace fulmen::detail {
namespace {

std::string category_in(const Cell& cell) {
  if (const auto* text = std::get_if<std::string>(&cell.value)) return *text;
  const auto* number = std::get_if<double>(&cell.value);
  return number == nullptr || std::isnan(*number) ? "" : fmt::format("{}", *number);
}

}  // namespace

RowEncoder::RowEncoder(const Features& features, const TableFormatOptions& format,
                       bool standardizes)
    : has_plain_numerals_(!format.decimal && !format.thousands), standardizes_(standardizes) {
  for (const Features::Feature& feature : features.all()) {
    Input& input = inputs_.emplace_back(Input{feature});
    for (size_t place = 0; place < feature.categories.size(); ++place)
      input.places.emplace(feature.categories[place], place);
  }
  for (const std::string& marker : format.na_values) {
    if (const std::optional<double> number = parse_number(marker))
      missing_numbers_.push_back(*number);
  }
}

std::optional<double> RowEncoder::number_in(const Cell& cell) const {
  std::optional<double> number = NAN;
  if (const auto* given = std::get_if<double>(&cell.value)) number = *given;
  if (const auto* text = std::get_if<std::string>(&cell.value))
    number = has_plain_numerals_ ? parse_number(*text) : std::nullopt;
  if (!number || std::isinf(*number)) return std::nullopt;
  return std::ranges::count(missing_numbers_, *number) > 0 ? NAN : *number;
}

bool RowEncoder::encode(const Row& row, float* x) const {
  for (const auto& [feature, places] : inputs_) {
    const auto cell = row.find(feature.name);
    if (cell == row.end()) return false;
    if (places.empty()) {
      const std::optional<double> number = number_in(cell->second);
      if (!number) return false;
      *x++ = feature.input_for(*number, standardizes_);
      continue;
    }
    const auto place = places.find(category_in(cell->second));
    if (place == places.end()) return false;
    x[place->second] = 1;
    x += feature.categories.size();
  }
  return true;
}

}  // namespace fulmen::detail
