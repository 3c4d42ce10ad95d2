#include <fulmen/data/tables/cell_store.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// Rounding so few would save nothing worth having.
constexpr size_t kUnroundedCells = size_t{1} << 20U;
// As a share of the distance between a column's least and greatest cells.
constexpr double kMostRoundingError = 1e-6;

}  // namespace

void CellStore::append(std::span<const double> row) {
  const size_t width = row.size();
  const size_t index = size_++ % kBlockRows;
  if (index == 0) {
    ranges_.resize(width);
    blocks_.push_back({.doubles = std::vector<std::vector<double>>(width)});
    blocks_.back().cells.reserve(kBlockRows * width);
  }
  Block& block = blocks_.back();
  block.cells.insert(block.cells.end(), row.begin(), row.end());
  // A code or a line number is off by 1 or more, if at all.
  const double most_error = size_ * width <= kUnroundedCells ? 0 : 0.5;
  for (size_t column = 0; column < width; ++column) {
    const double cell = row[column];
    const double rounded = block.cells[index * width + column];
    auto& [least, most] = ranges_[column];
    least = std::min(least, cell);
    most = std::max(most, cell);
    const bool is_blurred =
        std::abs(cell - rounded) > std::min(kMostRoundingError * (most - least), most_error);
    std::vector<double>& doubles = block.doubles[column];
    if (!is_blurred && doubles.empty()) continue;
    while (doubles.size() < index) doubles.push_back(block.cells[doubles.size() * width + column]);
    doubles.push_back(is_blurred ? cell : rounded);
  }
}

}  // namespace fulmen::detail
